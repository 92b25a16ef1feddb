"""A folder that `predict` wrote, as a table of annotations. Its arrays stay on disk, and are read by row group."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cellfeed_proto.errors import DataError, one_line, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.results import IDS, INDEX, MANIFEST, NAME, TO_FINISH, Manifest, part_name
from cellfeed_server import owners
from cellfeed_server.arrow import as_text
from cellfeed_server.catalog.ids import IdFinder
from cellfeed_server.dataset.annotations import Annotations, TableArray, array_form, as_numpy, unmatched
from cellfeed_server.dataset.columns import code_type
from cellfeed_server.dataset.members import HasMark, Member
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.storage.files import PinnedFile

_PROBED_NAMES = 8
_REMEDY = "run predict on the data as it is served, into a new folder"


@dataclass(frozen=True)
class _Parts:
    folder: Path
    manifest: Manifest
    files: list[PinnedFile]

    def check(self) -> None:
        with naming(self.folder.name):
            for file in self.files:
                file.check()

    @contextmanager
    def opened(self, number: int, **options: object) -> Iterator[pq.ParquetFile]:
        file = self.files[number]
        with naming(part_name(number)), file.unchanged():
            try:
                with pq.ParquetFile(file.path, **options) as parquet:
                    yield parquet
            except (pa.ArrowInvalid, OSError) as error:
                if getattr(error, "errno", None):
                    raise
                raise DataError(f"cannot be read ({one_line(error)}); remove it, and run predict again") from None

    def columns(self, number: int, names: list[str], labels: list[str]) -> pa.Table:
        owners.check()
        with self.opened(number, read_dictionary=labels) as parquet:
            expected = self.manifest.cells_in(number)
            if parquet.metadata.num_rows != expected:
                raise DataError(f"it does not have its {expected:,} cells; remove it, and run predict again")
            return parquet.read(names, use_threads=False)

    def take(self, name: str, rows: Array) -> Array:
        """`rows` ascend within each source."""
        numbers, places = np.divmod(rows.astype(np.int64), self.manifest.part_cells)
        edges = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(rows)]
        with naming(self.folder.name):
            return np.concatenate([self._of_part(name, int(numbers[a]), places[a:b]) for a, b in pairwise(edges)])

    def _of_part(self, name: str, number: int, rows: Array) -> Array:
        with self.opened(number, page_checksum_verification=True) as parquet:
            sizes = np.array([parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)])
            starts = offsets_of(sizes)
            groups, which = np.unique(starts.searchsorted(rows, "right") - 1, return_inverse=True)
            column = parquet.read_row_groups(groups.tolist(), [name], use_threads=False).column(0)
            return as_numpy(column)[rows - starts[groups][which] + offsets_of(sizes[groups])[which]]


def join_results(folder: Path, members: list[Member], has_mark: HasMark) -> Annotations:
    """Cells are found by their place in their source, so names may repeat. Every name is checked."""
    if not (folder / MANIFEST).exists():
        raise DataError(f"it is a folder with no {MANIFEST}; give a table, or a whole folder that predict wrote")
    manifest = Manifest.read(folder)
    if missing := manifest.missing(folder):
        cause = f"it is unfinished, and lacks {len(missing):,} of its {len(manifest.parts):,} parts"
        raise DataError(f"{cause}; {TO_FINISH}")
    parts = _Parts(folder, manifest, [PinnedFile(str(folder / part_name(number))) for number in manifest.parts])
    with parts.opened(0) as first:
        fields = [field for field in first.schema_arrow if field.name not in IDS]
        group_rows = first.metadata.row_group(0).num_rows
    arrays = {
        field.name: TableArray(*form, group_rows, manifest.run, partial(parts.take, field.name))
        for field in fields
        if (form := array_form(field.type))
    }
    plain = [field for field in fields if field.name not in arrays]
    rows = _rows_of_cells(parts, members, has_mark)
    return Annotations(
        name=folder.name,
        version=digest(manifest.run, *(file.stamp() for file in parts.files)),
        data={field.name: _column(parts, field) for field in plain},
        arrays=arrays,
        rows=rows,
        findings=tuple(unmatched(manifest.n_cells, rows)),
        check=parts.check,
    )


def _column(parts: _Parts, field: pa.Field) -> pa.Array:
    labels = [field.name] if pa.types.is_large_string(field.type) else []
    pieces = [parts.columns(number, [field.name], labels) for number in parts.manifest.parts]
    return pa.concat_tables(pieces).column(0).combine_chunks()


def _rows_of_cells(parts: _Parts, members: list[Member], has_mark: HasMark) -> Array:
    manifest = parts.manifest
    starts = offsets_of(np.array([member.n_cells for member in members]))
    rows = np.full(starts[-1], -1, code_type(manifest.n_cells))
    ids = sorted(manifest.source_rows, key=manifest.source_rows.__getitem__)
    firsts = np.array([manifest.source_rows[name][0] for name in ids])
    served = _served_sources(manifest, members)
    for name in served:
        member = members[served[name]]
        if _is_numbered(member) and not has_mark(member, bytes.fromhex(manifest.source_marks[name])):
            raise DataError(f"the cells of {member.id!r} have only numbers, and its data is not as it was; {_REMEDY}")
    for part in manifest.parts:
        table = parts.columns(part, [INDEX, NAME], [])
        index = table[INDEX].to_numpy()
        sources = firsts.searchsorted(index, "right") - 1
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(sources)) + 1, len(index)]):
            if (number := served.get(ids[sources[start]])) is not None:
                own = index[start:stop] - firsts[sources[start]]
                _check_names(members[number], own, table[NAME][start:stop], manifest.source_rows[ids[sources[start]]])
                rows[starts[number] + own] = part * manifest.part_cells + np.arange(start, stop)
    if rows.max(initial=-1) < 0:
        found = f"it is of {some(ids, 3)}, and the sources are {some((member.id for member in members), 3)}"
        raise DataError(f"none of its cells is served: {found}; serve those, or {_REMEDY}")
    return rows


def _served_sources(manifest: Manifest, members: list[Member]) -> dict[str, int]:
    """By the id that each had. Added files may have given it more of its folders since."""
    finder = IdFinder({member.id: member.spec for member in members})
    found = {}
    for name, (start, stop) in manifest.source_rows.items():
        try:
            numbers = finder.possible(name)
        except DataError:
            continue
        alike = [number for number in numbers if members[number].n_cells == stop - start]
        if len(alike) > 1 and finder.has(name) not in alike:
            raise DataError(f"its source {name!r} may be {finder.either(alike)}; give the right one that id")
        if alike or finder.has(name) is not None:
            found[name] = (alike or numbers)[0]
    return found


def _is_numbered(member: Member) -> bool:
    """Names such as 0, 1, 2 or cell_1, cell_2 would fit any cells."""
    names = as_text(member.column(None, 0, min(member.n_cells, _PROBED_NAMES)).array).to_pylist()
    numbers = [int(last[1]) for name in names if (last := re.search(r"(\d{1,18})\D*$", name or ""))]
    return len(numbers) == len(names) and bool((np.diff(numbers) == 1).all())


def _check_names(member: Member, rows: Array, names: pa.ChunkedArray, span: list[int]) -> None:
    if member.n_cells != span[1] - span[0]:
        raise DataError(f"{member.id!r} had {span[1] - span[0]:,} cells then, and has {member.n_cells:,}; {_REMEDY}")
    stored = as_text(member.column(None, int(rows[0]), int(rows[-1]) + 1).array).take(rows - rows[0])
    if (place := pc.index(pc.equal(stored, names), False).as_py()) >= 0:
        cause = f"cell {rows[place]:,} of {member.id!r} was {names[place].as_py()!r}, and is {stored[place].as_py()!r}"
        raise DataError(f"{cause}; {_REMEDY}")
