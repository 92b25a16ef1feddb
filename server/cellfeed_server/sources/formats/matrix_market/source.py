"""A Matrix Market file and its tables of barcodes and features, as one source."""

import os
import posixpath
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest
from cellfeed_server.config.options import SourceSpec, in_bucket, is_url
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Layer, MemoryTable, Source, SourceTable, Values
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.tree import text
from cellfeed_server.sources.formats.matrix_market.matrix import MarketMatrix, MatrixHeader, read_header, unzipped
from cellfeed_server.sources.formats.matrix_market.names import (
    BARCODES,
    FEATURES,
    TableKind,
    genome_folder,
    table_among,
    usual_names,
)
from cellfeed_server.sources.storage.opening import FileOpener, Opened, open_file, open_folder
from cellfeed_server.sources.storage.ranged import RangedFile

Table = tuple[RangedFile, pa.Array]  # With its lines.
# The first field of a header, as R and pandas write one by default, or as people name such columns.
_HEADING = re.compile(r"#?(|x|0|v1|index|id|name|bc_wells|(cell_?)?barcodes?|(cell|gene|feature)s?.?(ids?|names?)?)")
_FEATURE_COLUMNS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")
_MOST_GENOMES = 8


class ThreeFiles:
    """A change to any of them is a change to the source."""

    def __init__(self, *files: RangedFile) -> None:
        self._files = files
        self.version = digest(*(file.version for file in files))

    def check(self) -> None:
        self._files[0].check()
        for table in self._files[1:]:
            with naming(posixpath.basename(table.path)):
                table.check()

    def stamp(self) -> str:
        self.check()
        return " ".join(file.files.stamp() for file in self._files if file.files)

    def changed_at(self) -> int:
        return max(file.files.changed_at() for file in self._files if file.files)

    def sample_bytes(self) -> str:
        return digest(*(file.files.sample_bytes() for file in self._files if file.files))


def open_matrix_market(spec: SourceSpec) -> Source:
    file = open_file(spec.path, spec)
    findings = Findings()
    header = read_header(file)
    barcodes, features = tables_beside(file.path, spec, open_file)
    cells = (barcodes, read_lines(barcodes))
    genes = (features, feature_lines(features))
    cell_axis = _cell_axis(header, cells, genes)
    if cell_axis == 0:
        cause = "its matrix is stored as cells by features, as only that fits its tables"
        findings.add(Finding("read_as", cause))
    obs = BarcodeTable(*cells, len(cells[1]) - header.shape[cell_axis])
    var = FeatureTable(features, len(genes[1]) - header.shape[1 - cell_axis])
    layers = {"X": Layer(MarketMatrix(file, header, cell_axis), var)}
    files = ThreeFiles(file, barcodes, features)
    local = None if is_url(file.path) else files
    stamps = {one.path: one.stamp for one in (file, barcodes, features)}
    return Source("mtx", obs, layers, {}, files.version, files.check, file.meter, findings, files=local, stamps=stamps)


def tables_beside(path: str, spec: SourceSpec, opener: FileOpener[Opened]) -> list[Opened]:
    """A matrix's barcodes and features."""
    names = _names_beside(path, spec)
    return [_open_table(path, names, kind, spec, opener) for kind in (BARCODES, FEATURES)]


def _names_beside(path: str, spec: SourceSpec) -> tuple[str, ...] | None:
    """None if the folder cannot be listed."""
    if not is_url(path):
        return tuple(os.listdir(os.path.dirname(path)))
    if in_bucket(path):
        from obstore.exceptions import PermissionDeniedError, UnauthenticatedError

        with suppress(PermissionDeniedError, UnauthenticatedError):
            return tuple(open_folder(posixpath.dirname(path), spec).children())
    return None


def _open_table(
    matrix_path: str, names: tuple[str, ...] | None, kind: TableKind, spec: SourceSpec, opener: FileOpener[Opened]
) -> Opened:
    folder, matrix = posixpath.split(matrix_path)
    usual = usual_names(matrix, kind)
    if names is None:
        for name in usual:
            with suppress(DataError):  # A server that cannot be listed may answer 403 for what it lacks.
                return opener(f"{folder}/{name}", spec)
    elif (found := table_among(names, matrix, kind)) is not None:
        with naming(found):
            return opener(f"{folder}/{found}", spec)
    raise DataError(f"its table of {kind.what} is missing; put {usual[0]} beside it")


def _cell_axis(header: MatrixHeader, cells: Table, genes: Table) -> int:
    """The columns, as in 10x's files, unless only the rows fit."""
    for axis in (1, 0):
        if _fits(cells, header.shape[axis]) and _fits(genes, header.shape[1 - axis]):
            return axis
    found = " and ".join(f"{posixpath.basename(file.path)} has {len(lines):,}" for file, lines in (genes, cells))
    raise DataError(
        f"its matrix is {header.shape[0]:,} features by {header.shape[1]:,} cells, but {found} lines; "
        "one of them is cut short, or belongs to another sample"
    )


def _fits(table: Table, length: int) -> bool:
    return len(table[1]) == length or (len(table[1]) == length + 1 and has_heading(*table))


def read_lines(file: RangedFile) -> pa.Array:
    with naming(posixpath.basename(file.path)), unzipped(file) as stream:
        content = text(stream.read()).removeprefix("\ufeff").rstrip("\r\n")
    return pc.split_pattern(pa.array([content] if content else [], pa.large_string()), "\n").flatten()


def has_heading(file: RangedFile, lines: pa.Array) -> bool:
    return bool(len(lines) and _HEADING.fullmatch(_fields(file, lines[:1], 1)[0][0].as_py().lower()))


def _fields(file: RangedFile, lines: pa.Array, most: int) -> list[pa.Array]:
    """The first columns, without quotes. A field that a line lacks is missing."""
    split = pc.split_pattern(lines, "," if ".csv" in posixpath.basename(file.path) else "\t", max_splits=most)
    width = min(pc.max(pc.list_value_length(split)).as_py() or 1, most)
    padded = pc.list_slice(split, 0, width, return_fixed_size_list=True)
    return [pc.utf8_trim(pc.list_element(padded, number), '"\r') for number in range(width)]


def _has_row_numbers(file: RangedFile, lines: pa.Array) -> bool:
    """Whether a table with a heading is one column of names, which R or pandas numbered as they do by default."""
    heading = _fields(file, lines[:1], 3)
    first_rows = _fields(file, lines[1:3], 3)
    if len(first_rows) != 2 or not _HEADING.fullmatch(heading[-1][0].as_py().lower()):
        return False
    return first_rows[0].to_pylist() in (["0", "1"], ["1", "2"])


class BarcodeTable(SourceTable):
    """The names stay in memory, since a gzipped file cannot be read in part. `skipped` lines come before them."""

    def __init__(self, file: RangedFile, lines: pa.Array, skipped: int) -> None:
        self._file = file
        self._skipped = skipped
        self.length = len(lines) - skipped
        self.columns = []
        self._names: pa.Array | None = self._parse(lines)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_names": None}

    def _parse(self, lines: pa.Array) -> pa.Array:
        column = int(self._skipped and _has_row_numbers(self._file, lines))
        return _fields(self._file, lines[self._skipped :], column + 1)[column]

    def read(self, column: str | None, start: int, stop: int) -> Values:
        if self._names is None:
            self._names = self._parse(read_lines(self._file))
        return Values(self._names[start:stop])


class FeatureTable(SourceTable):
    """It is read again when needed: a thousand samples would otherwise each keep a copy of the same genes."""

    def __init__(self, file: RangedFile, skipped: int) -> None:
        self._file = file
        self._skipped = skipped
        table = _features(file, skipped)
        self.length = table.length
        self.columns = table.columns

    def read(self, column: str | None, start: int, stop: int) -> Values:
        return _features(self._file, self._skipped).read(column, start, stop)


feature_lines = lru_cache(maxsize=2)(read_lines)


@lru_cache(maxsize=4)
def _features(file: RangedFile, skipped: int) -> MemoryTable:
    """With the columns that Cell Ranger's HDF5 files are given."""
    lines = feature_lines(file)[skipped:]
    fields = _fields(file, lines, len(_FEATURE_COLUMNS))
    if ".bed" in posixpath.basename(file.path) and len(fields) >= 3:
        colon, dash = (pa.scalar(mark, pa.large_string()) for mark in ":-")
        fields = [pc.binary_join_element_wise(pc.binary_join_element_wise(*fields[:2], colon), fields[2], dash)]
    columns = dict(zip(_FEATURE_COLUMNS, fields, strict=False))
    names = pc.coalesce(columns.pop("name", fields[0]), fields[0])
    if match := genome_folder(file.path):
        columns["genome"] = pa.repeat(pa.scalar(match["genome"], pa.large_string()), len(names))
    elif len(fields) > 1 and (genomes := _genomes(fields[0], names, columns.get("feature_types"))) is not None:
        columns["genome"] = genomes
    return MemoryTable(len(names), names, columns)


def _genomes(ids: pa.Array, names: pa.Array, types: pa.Array | None) -> pa.Array | None:
    """With several genomes, Cell Ranger puts each gene's before both its id and its name, as in mm10___Xkr4."""
    prefixes = pc.struct_field(pc.extract_regex(ids, r"^(?P<genome>.+?)_+ENS[A-Z]*\d"), "genome")
    prefixes = pc.coalesce(prefixes, pc.struct_field(pc.extract_regex(ids, r"^(?P<genome>[^_]+)_"), "genome"))
    is_gene = pa.repeat(True, len(ids)) if types is None else pc.equal(types, "Gene Expression").fill_null(False)
    genomes = prefixes.filter(is_gene).unique().to_pylist()
    if None in genomes or not 1 < len(genomes) <= _MOST_GENOMES:
        return None
    for genome in genomes:
        own = names.filter(pc.and_(is_gene, pc.equal(prefixes, genome)))
        if not pc.all(pc.starts_with(own, f"{genome}_")).as_py():
            return None
    return pc.if_else(is_gene, prefixes, pa.scalar("", prefixes.type))
