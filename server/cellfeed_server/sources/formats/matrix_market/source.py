"""A Matrix Market file, its tables of cells and genes, and the matrices that share them, as one source."""

import posixpath
from functools import lru_cache

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Layer, MemoryTable, Source, SourceTable, Values
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.matrix_market.beside import files_beside
from cellfeed_server.sources.formats.matrix_market.matrix import MarketMatrix, read_header
from cellfeed_server.sources.formats.matrix_market.tables import AxisTable, cell_axis, cells_in, genes_in, read_axis
from cellfeed_server.sources.storage.opening import open_file
from cellfeed_server.sources.storage.ranged import RangedFile

_gene_axis = lru_cache(maxsize=2)(read_axis)


class SeveralFiles:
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
    beside = files_beside(file.path, spec, open_file)
    cells = read_axis(beside.cells)
    genes = _gene_axis(beside.genes)
    if (axis := cell_axis(header.shape, cells, genes)) is None:
        raise DataError(_misfit(header.shape, cells, genes))
    if axis == 0:
        findings.add(Finding("read_as", "its matrix is stored as cells by features, as its tables show"))
    obs = cells_in(cells, header.shape[axis], findings)
    var = FeatureTable(beside.genes, header.shape[1 - axis], beside.gene_names)
    layers = {"X": Layer(MarketMatrix(file, header, axis), var)}
    for name, other in beside.layers.items():
        try:
            layers.setdefault(name, layers["X"] if other is None else Layer(_alike(other, file, axis), var))
        except DataError as error:
            findings.add(
                Finding("left_out", f"its layer {name!r} is left out: {error}", subject=Subject("layer", name))
            )
    files = SeveralFiles(file, *beside.every)
    local = None if any(is_url(one.path) for one in (file, *beside.every)) else files
    stamps = {one.path: one.stamp for one in (file, *beside.every)}
    return Source("mtx", obs, layers, {}, files.version, files.check, file.meter, findings, files=local, stamps=stamps)


def _alike(other: RangedFile, main: RangedFile, axis: int) -> MarketMatrix:
    with naming(posixpath.basename(other.path)):
        header = read_header(other)
        if header.shape != read_header(main).shape:
            raise DataError(f"it is {header.shape[0]:,} by {header.shape[1]:,}, unlike the main matrix")
    other.meter = main.meter
    return MarketMatrix(other, header, axis)


def _misfit(shape: tuple[int, int], cells: AxisTable, genes: AxisTable) -> str:
    found = " and ".join(f"{posixpath.basename(table.path)} has {max(table.lengths):,}" for table in (genes, cells))
    return (
        f"its matrix is {shape[0]:,} features by {shape[1]:,} cells, but {found} lines of names; one of them is cut "
        "short, belongs to another sample, or has a blank name, a title, a total or an unknown header among its lines"
    )


class FeatureTable(SourceTable):
    """It is read again when needed: a thousand samples would otherwise each keep a copy of the same genes."""

    def __init__(self, file: RangedFile, length: int, symbols: RangedFile | None) -> None:
        self._files = file, symbols
        self.length = length
        self.columns = _features(file, symbols, length).columns

    def read(self, column: str | None, start: int, stop: int) -> Values:
        return _features(*self._files, self.length).read(column, start, stop)


@lru_cache(maxsize=4)
def _features(file: RangedFile, symbols: RangedFile | None, length: int) -> MemoryTable:
    return genes_in(_gene_axis(file), length, None if symbols is None else read_axis(symbols))
