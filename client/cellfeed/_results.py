"""Writes the folder of `predict`. A file gets its name only once it is whole and on disk."""

import json
import os
import secrets
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from queue import Queue
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellfeed._model import PredictingModel
from cellfeed_proto.errors import Error, one_line, some
from cellfeed_proto.native import Array
from cellfeed_proto.results import INDEX, MANIFEST, NAME, SOURCE, TO_FINISH, UNFINISHED, Manifest, part_name

_TEMPORARY = ".cellfeed-"
_GROUPS_BEHIND = 8
_GROUP_BYTES = 1 << 20  # A server reads a row group at a time.
_INPUTS = ("layer", "layers", "obs", "obsm", "neighbors", "preprocess", "dtype", "seed")  # Of the options.
_INDEX_COLUMN = {"name": INDEX, "field_name": INDEX, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}
_FOR_PANDAS = {"pandas": json.dumps({"index_columns": [INDEX], "column_indexes": [], "columns": [_INDEX_COLUMN]})}
_NEW_PATH = "give another path, or remove the folder"


class Results(NamedTuple):
    """Of the cells of a part from `start` on."""

    part: int
    ids: pa.Table  # Of the whole part.
    start: int
    values: dict[str, Array]

    @property
    def cells(self) -> int:
        return len(next(iter(self.values.values())))


class _CutShort(Exception):
    """The function failed within a part."""


class ResultFolder:
    """It refuses a folder that holds anything but results of the same cells, inputs and model, and leaves it alone."""

    def __init__(self, path: Path, planned: Manifest, model: PredictingModel) -> None:
        self._path = path
        self._model = model
        self.manifest = planned
        self._has_failed = False  # In the thread that writes.
        with self._named_errors():
            path.mkdir(parents=True, exist_ok=True)
            names = [name for name in os.listdir(path) if name != UNFINISHED and not name.startswith(".")]
            if (path / MANIFEST).exists():  # Another rank may be ahead, so the names were listed first.
                self.manifest = _agreeing(Manifest.read(path), planned)
            elif names:
                raise Error(f"it holds {some(names, 3)}, and is no folder of predict's; give a new or empty one")
        self._require_model()
        with self._named_errors():
            if self.missing():
                (path / UNFINISHED).write_text(f"Some parts are missing: {TO_FINISH}.\n")

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"{self._path}: it cannot be written ({one_line(error)}); mend that, and run again") from None
        except Error as error:
            raise type(error)(f"{self._path}: {error}") from None

    def missing(self) -> list[int]:
        return self.manifest.missing(self._path)

    def _require_model(self) -> None:
        if self._model.differs_from(self.manifest.model):
            raise Error(
                f"{self._path}: it holds results of a model with other weights; if you retrained it, {_NEW_PATH}; "
                "else load the same weights on every rank and in every run, and seed any that are drawn at random"
            )

    def _begin(self, first: Results, columns: dict[str, str]) -> None:
        """The first results of any rank settle the columns and the model."""
        witness = self._model.witness(first.ids[INDEX][: first.cells].to_numpy(), first.values)
        with self._named_errors():
            with suppress(FileExistsError), self._new_file(MANIFEST) as file:
                file.write(replace(self.manifest, columns=columns, model=witness).text().encode())
            stored = _agreeing(Manifest.read(self._path), self.manifest)
            if stored.part_cells != self.manifest.part_cells:
                raise Error("another rank began it with another batch_size or world size; give all the same")
            self.manifest = stored
        self._require_model()

    def _require_columns(self, batch: Results) -> None:
        columns = {name: _type_of(values) for name, values in batch.values.items()}
        if not self.manifest.columns:
            self._begin(batch, columns)
        if columns != self.manifest.columns:
            raise Error(
                f"{self._path}: it has the columns {self.manifest.columns}, and the function gave {columns}; "
                f"return the same keys, types and widths for every batch, or {_NEW_PATH}"
            )

    @contextmanager
    def _new_file(self, name: str) -> Iterator[BinaryIO]:
        """Unlike a rename, a link replaces nothing."""
        temporary = self._path / f"{_TEMPORARY}{secrets.token_hex(8)}"
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # Another process has finished the folder, and tidied it.
                os.link(temporary, self._path / name)
        finally:
            temporary.unlink(missing_ok=True)

    def write(self, batches: Iterator[Results]) -> None:
        """The files are written in a thread, a few row groups behind. Errors in making the results pass as they are."""
        groups: Queue[list[Results] | None] = Queue(_GROUPS_BEHIND)
        with ThreadPoolExecutor(1, "cellfeed-results") as pool:
            writing = pool.submit(self._write_all, iter(groups.get, None))
            try:
                for group in self._row_groups(batches):
                    groups.put(group)
                    if self._has_failed:
                        break
            finally:
                groups.put(None)
        writing.result()

    def _write_all(self, groups: Iterator[list[Results]]) -> None:
        try:
            with self._named_errors():
                for number, own in groupby(groups, lambda group: group[0].part):
                    self._write_part(number, map(self._table, own))
        except Exception:
            self._has_failed = True
            deque(groups, 0)  # So that whoever makes them is never left waiting.
            raise

    def _write_part(self, number: int, tables: Iterator[pa.Table]) -> None:
        """The shards of one model have the same rank, so the part may be there by the end."""
        first = next(tables)
        left = self.manifest.cells_in(number)
        with suppress(FileExistsError, _CutShort), self._new_file(part_name(number)) as file:
            with _parquet_writer(file, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
                    if not (left := left - len(table)):
                        return
            raise _CutShort

    def _table(self, group: list[Results]) -> pa.Table:
        ids = group[0].ids[group[0].start : group[-1].start + group[-1].cells]
        sources = ids[SOURCE].cast(pa.large_string()).combine_chunks().dictionary_encode()
        joined = {name: np.concatenate([batch.values[name] for batch in group]) for name in self.manifest.columns}
        columns = {name: _as_arrow(name, values) for name, values in joined.items()}
        return pa.table({INDEX: ids[INDEX], SOURCE: sources, NAME: ids[NAME], **columns}, metadata=_FOR_PANDAS)

    def _row_groups(self, batches: Iterator[Results]) -> Iterator[list[Results]]:
        held = []
        size = 0
        for batch in batches:
            self._require_columns(batch)
            held.append(batch)
            size += sum(values.nbytes for values in batch.values.values())
            if size >= _GROUP_BYTES or batch.start + batch.cells == len(batch.ids):
                yield held
                held = []
                size = 0

    def finish(self) -> bool:
        with self._named_errors():
            if self.missing():
                return False
            for leftover in (self._path / UNFINISHED, *self._path.glob(f"{_TEMPORARY}*")):
                if leftover.exists():  # A finished folder may be read-only.
                    leftover.unlink(missing_ok=True)
            return True


def _type_of(values: Array) -> str:
    return (values.dtype.name if values.dtype.kind in "biuf" else "text") + "".join(f"[{n}]" for n in values.shape[1:])


def _as_arrow(name: str, values: Array) -> pa.Array:
    if values.dtype.kind not in "biuf":
        try:
            return pa.array(values.astype(object), pa.large_string(), from_pandas=True)
        except pa.ArrowException:
            raise Error(f"the function's {name!r} is neither texts nor numbers of one shape; give one kind") from None
    array = pa.array(values.reshape(-1))
    for length in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, type=pa.list_(pa.field("element", array.type, False), length))
    return array


def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    """A model's floats do not compress."""
    labels = [field.name for field in schema if field.name != NAME and not pa.types.is_nested(field.type)]
    options: dict[str, Any] = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    options["write_batch_size"] = 1 << 16
    return pq.ParquetWriter(file, schema, use_dictionary=[name for name in labels if name != INDEX], **options)


def _agreeing(stored: Manifest, mine: Manifest) -> Manifest:
    then = stored.provenance
    now = mine.provenance
    if then["fingerprint"] != now["fingerprint"]:
        hint = f'if files were added since, create the dataset with sources= the "sources" of its {MANIFEST}'
        raise Error(f"it holds results of other data; {hint}; else {_NEW_PATH}")
    if stored.selection != mine.selection:
        raise Error(f"it holds results of another selection, of {stored.n_cells:,} cells; {_NEW_PATH}")
    pairs = {name: (then["options"].get(name), now["options"].get(name)) for name in _INPUTS}
    pairs |= {"genes": (then["genes"], now["genes"]), "modalities": (then.get("features"), now.get("features"))}
    if differing := [name for name, pair in pairs.items() if not _keeps(*pair)]:
        raise Error(f"it holds results that were made with other {differing[0]}; restore that, or {_NEW_PATH}")
    if stored.inputs != mine.inputs:
        raise Error(f"it holds results of other labels, obsm or controls; restore those, or {_NEW_PATH}")
    return stored


def _keeps(then: Any, now: Any) -> bool:
    """An option may have gained fields since."""
    if then == now:
        return True
    if isinstance(then, dict) and isinstance(now, dict) and "kind" in then:
        return all(now.get(key) == value for key, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_keeps, then, now))
    return False
