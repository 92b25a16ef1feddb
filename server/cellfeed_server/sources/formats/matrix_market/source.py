"""A Matrix Market file and the two tables beside it, as one source."""

import os
import posixpath
from contextlib import suppress

import pyarrow as pa

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.urls import in_bucket, is_url
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Layer, Source
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.matrix_market.matrix import MarketMatrix, MatrixHeader, read_header
from cellfeed_server.sources.formats.matrix_market.names import BARCODES, FEATURES, TableKind, table_among, usual_names
from cellfeed_server.sources.formats.matrix_market.tables import (
    BarcodeTable,
    FeatureTable,
    feature_lines,
    has_heading,
    read_lines,
)
from cellfeed_server.sources.storage.folders import open_folder
from cellfeed_server.sources.storage.opening import Opened, Opener, open_file
from cellfeed_server.sources.storage.ranged import RangedFile

Table = tuple[RangedFile, pa.Array]  # With its lines.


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
    file, findings = open_file(spec.path, spec), Findings()
    header, (barcodes, features) = read_header(file), tables_beside(file.path, spec, open_file)
    cells, genes = (barcodes, read_lines(barcodes)), (features, feature_lines(features))
    cell_axis = _cell_axis(header, cells, genes)
    if cell_axis == 0:
        cause = "its matrix is stored as cells by features, as only that fits its tables"
        findings.add(Finding("read_as", cause))
    obs = BarcodeTable(*cells, len(cells[1]) - header.shape[cell_axis])
    var = FeatureTable(features, len(genes[1]) - header.shape[1 - cell_axis])
    layers, files = {"X": Layer(MarketMatrix(file, header, cell_axis), var)}, ThreeFiles(file, barcodes, features)
    local = None if is_url(file.path) else files
    stamps = {one.path: one.stamp for one in (file, barcodes, features)}
    return Source("mtx", obs, layers, {}, files.version, files.check, file.meter, findings, files=local, stamps=stamps)


def tables_beside(path: str, spec: SourceSpec, opener: Opener[Opened]) -> list[Opened]:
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
    matrix_path: str, names: tuple[str, ...] | None, kind: TableKind, spec: SourceSpec, opener: Opener[Opened]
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
