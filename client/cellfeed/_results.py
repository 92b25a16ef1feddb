"""Writes the folder of `predict`. A file gets its name only once it is whole and on disk."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellfeed_proto.errors import Error, one_line, some
from cellfeed_proto.native import Array
from cellfeed_proto.results import INDEX, MANIFEST, NAME, SOURCE, TO_FINISH, UNFINISHED, Manifest, part_name

_TEMPORARY = ".cellfeed-"
_GROUP_BYTES = 1 << 20  # A server reads a row group at a time.
_INPUTS = ("layer", "layers", "obs", "obsm", "neighbors", "preprocess", "dtype", "seed")  # Of the options.
_INDEX_COLUMN = {"name": INDEX, "field_name": INDEX, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}
_FOR_PANDAS = {"pandas": json.dumps({"index_columns": [INDEX], "column_indexes": [], "columns": [_INDEX_COLUMN]})}
_NEW_PATH = "give another path, or remove the folder"


class ResultFolder:
    """It refuses a folder that holds anything but results of the same cells and inputs, and changes nothing there."""

    def __init__(self, path: Path, planned: Manifest) -> None:
        self._path = path
        self.manifest = planned
        with self._named_errors():
            path.mkdir(parents=True, exist_ok=True)
            names = [name for name in os.listdir(path) if name != UNFINISHED and not name.startswith(".")]
            if (path / MANIFEST).exists():  # Another rank may be ahead, so the names were listed first.
                self.manifest = _agreeing(Manifest.read(path), planned)
            elif names:
                raise Error(f"it holds {some(names, 3)}, and is no folder of predict's; give a new or empty one")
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

    def _require_columns(self, columns: dict[str, str]) -> None:
        """The first results of any rank settle them."""
        if not self.manifest.columns:
            with self._named_errors():
                with suppress(FileExistsError), self._new_file(MANIFEST) as file:
                    file.write(replace(self.manifest, columns=columns).text().encode())
                stored = _agreeing(Manifest.read(self._path), self.manifest)
                if stored.part_cells != self.manifest.part_cells:
                    raise Error("another rank has begun it with another batch_size; run again, with the same on all")
                self.manifest = stored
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

    def write(self, number: int, ids: pa.Table, batches: Iterator[dict[str, Array]]) -> None:
        """`batches` are the results of the cells `ids`, in order. Errors in making them pass as they are."""
        sources = ids[SOURCE].cast(pa.large_string()).combine_chunks().dictionary_encode()
        ids = ids.set_column(ids.column_names.index(SOURCE), SOURCE, sources).replace_schema_metadata(_FOR_PANDAS)
        with ExitStack() as part:
            writer = None
            for results in self._row_groups(batches):
                cells = len(next(iter(results.values())))
                group = ids[:cells]
                ids = ids[cells:]
                with self._named_errors():
                    for name in self.manifest.columns:
                        group = group.append_column(name, _as_arrow(name, results[name]))
                    if writer is None:
                        # The shards of one model have the same rank, so the part may be there by the end.
                        part.enter_context(suppress(FileExistsError))
                        file = part.enter_context(self._new_file(part_name(number)))
                        writer = part.enter_context(_parquet_writer(file, group.schema))
                    writer.write_table(group)
            with self._named_errors():
                part.close()

    def _row_groups(self, batches: Iterator[dict[str, Array]]) -> Iterator[dict[str, Array]]:
        held: list[dict[str, Array]] = []
        size = 0
        for results in batches:
            self._require_columns({name: _type_of(values) for name, values in results.items()})
            held.append(results)
            size += sum(values.nbytes for values in results.values())
            if size >= _GROUP_BYTES:
                yield _joined(held)
                held = []
                size = 0
        if held:
            yield _joined(held)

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


def _joined(batches: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([results[name] for results in batches]) for name in batches[0]}


def _as_arrow(name: str, values: Array) -> pa.Array:
    if values.dtype.kind not in "biuf":
        try:
            return pa.array(values.astype(object), pa.large_string(), from_pandas=True)
        except pa.ArrowException:
            raise Error(f"the function's {name!r} is neither texts nor numbers of one shape; give one kind") from None
    array = pa.array(values.reshape(-1))
    for length in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    """A model's floats do not compress."""
    labels = [field.name for field in schema if field.name != NAME and not pa.types.is_nested(field.type)]
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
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
    if isinstance(then, dict) and isinstance(now, dict) and "kind" in then:
        return all(now.get(key) == value for key, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_keeps, then, now))
    return bool(then == now)
