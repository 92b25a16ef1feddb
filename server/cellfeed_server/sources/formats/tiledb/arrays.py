"""Plain 2-D TileDB arrays, and cellarr collections of them."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, nearest, need, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import Layer, Matrix, MemoryTable, Meter, Source, SourceTable, Values
from cellfeed_server.sources.empty_runs import Rows
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.tree import to_arrow
from cellfeed_server.sources.formats.tiledb.tiled import (
    Config,
    Entries,
    Ids,
    Snapshot,
    TiledDense,
    TiledMatrix,
    among_filled_cells,
    context_config,
    gaps,
    long_gaps,
    note_unwritten,
    pin,
    try_in_a_helper,
    watch,
)
from cellfeed_server.sources.matrices.dense import DenseMatrix
from cellfeed_server.sources.storage.faults import passing_faults
from cellfeed_server.sources.storage.files import Folder

tiledb = need("tiledb", "tiledb", "reading a TileDB array")
_UNBOUNDED = 2**31 - 2**20


@cache
def _context(config: Config) -> Any:
    return tiledb.Ctx(dict(config))


def _snapshot(uri: str, options: SourceOptions, timestamp: int) -> Snapshot[Any]:
    def open_with(config: Config) -> Any:
        return tiledb.open(uri, "r", ctx=_context(config), timestamp=timestamp)

    try_in_a_helper("tiledb", uri, options)
    return Snapshot(uri, options, timestamp, open_with)


@passing_faults()
def open_array(uri: str, options: SourceOptions) -> Source:
    snapshot = _snapshot(uri, options, pin(options))
    meter = Meter()
    findings = Findings()
    schema = _two_dimensional(snapshot)
    filled = snapshot.handle.nonempty_domain()
    axes = []
    for axis, dimension in enumerate(schema.domain):
        low, high = map(int, dimension.domain)
        # A dense array reads as its fill value where it was never written, and a vast domain is no shape.
        if not schema.sparse or high - low >= _UNBOUNDED:
            if filled is None:
                raise DataError("the array is empty; write to it first, or give a later timestamp")
            written = (low if schema.sparse else int(filled[axis][0]), int(filled[axis][1]))
            if written != (low, high):
                cause = f"dimension {dimension.name!r} is served from {written[0]:,} to {written[1]:,}, as written"
                findings.add(Finding("read_as", cause))
            low, high = written
        axes.append(Ids(low, high - low + 1))
    limits.of_a_source(axes[0].length, axes[1].length)
    layer = Layer(_matrix(snapshot, *axes, options=options, meter=meter), MemoryTable(axes[1].length))
    runs = _unwritten(snapshot, layer.matrix, *axes, options=options)
    note_unwritten(findings, Subject("layer", "X"), runs, schema.sparse)
    return Source("tiledb", MemoryTable(axes[0].length), {"X": layer}, {}, *watch([snapshot]), meter, findings)


@passing_faults()
def open_cellarr(uri: str, folder: Folder, options: SourceOptions) -> Source:
    timestamp = pin(options)
    meter = Meter()
    uri = uri.rstrip("/")
    paths = [path for name in folder.children() for path in (name, *(f"{name}/{x}" for x in folder.children(name)))]
    arrays = [path for path in sorted(paths) if "/__" not in "/" + path and "__schema" in folder.children(path)]
    snapshots = {path: _snapshot(f"{uri}/{path}", options, timestamp) for path in arrays}

    def table(usual: str, column: str) -> Snapshot[Any]:
        marked = [snapshot for snapshot in snapshots.values() if snapshot.handle.schema.has_attr(column)]
        if usual not in snapshots and len(marked) != 1:
            raise DataError(f"it is not a cellarr collection, having no {usual}; give the path of one array in it")
        return snapshots.get(usual) or marked[0]

    obs = _TileTable(table("cell_metadata", "cellarr_sample"), None)
    var = _TileTable(table("gene_annotation", "cellarr_gene_index"), "cellarr_gene_index")
    assays = {path.rpartition("/")[2]: array for path, array in snapshots.items() if array.handle.schema.ndim == 2}
    layers = {
        name: Layer(_matrix(assay, obs.ids, var.ids, options=options, meter=meter), var)
        for name, assay in assays.items()
    }
    if "X" not in layers and ("counts" in layers or len(layers) == 1):
        main = "counts" if "counts" in layers else next(iter(layers))
        layers["X"] = layers[main]
        assays["X"] = assays[main]
    findings = Findings()
    for name, assay in assays.items():
        runs = _unwritten(assay, layers[name].matrix, obs.ids, var.ids, options=options)
        note_unwritten(findings, Subject("layer", name), runs, assay.handle.schema.sparse)
    return Source("cellarr", obs, layers, {}, *watch(snapshots.values()), meter, findings)


def _unwritten(
    snapshot: Snapshot[Any], matrix: Matrix, cells: Ids, genes: Ids, *, options: SourceOptions
) -> list[Rows]:
    """Told from the bounds that each fragment records."""
    handle = snapshot.handle
    fragments = tiledb.FragmentInfoList(handle.uri, ctx=_context(context_config(handle.uri, options)))
    bounds = [part.nonempty_domain for part in fragments if part.timestamp_range[0] <= handle.timestamp_range[1]]
    boxes = [(cells.between(*rows), genes.between(*columns)) for rows, columns in bounds]
    if handle.schema.sparse:
        return among_filled_cells(matrix, long_gaps([rows for rows, _ in boxes], cells.length))
    return gaps(boxes, (cells.length, genes.length))


def _two_dimensional(snapshot: Snapshot[Any]) -> Any:
    schema = snapshot.handle.schema
    if schema.ndim != 2 or any(dimension.dtype.kind not in "iu" for dimension in schema.domain):
        raise DataError("it is a TileDB array without two integer dimensions; give a matrix of cells by genes")
    return schema


def _matrix(snapshot: Snapshot[Any], cells: Ids, genes: Ids, *, options: SourceOptions, meter: Meter) -> Matrix:
    schema = _two_dimensional(snapshot)
    names = [schema.attr(i).name for i in range(schema.nattr)]
    if options.attribute is None and len(names) != 1:
        raise DataError(f"it has several attributes ({some(names)}); choose one with the option attribute")
    name = names[0] if options.attribute is None else options.attribute
    if name not in names:
        raise DataError(f"it has no attribute {name!r}; {nearest(name, names)}")
    attribute = schema.attr(names.index(name))
    rows, columns = schema.domain
    if attribute.isnullable or attribute.isvar:
        raise DataError(f"its attribute {name!r} is nullable or of variable length; store plain numbers")
    tile = int(rows.tile or cells.length)
    if not schema.sparse:

        def box(row_range: tuple[int, int], column_range: tuple[int, int]) -> Array:
            return snapshot.read(lambda handle: _query(handle, name, [row_range], [column_range])[name])

        extents = tile, int(columns.tile or genes.length)
        return DenseMatrix("the array", TiledDense(cells, genes, attribute.dtype, extents, meter, box))

    def entries(firsts: Array, lasts: Array) -> Entries:
        ranges = list(zip(firsts.tolist(), lasts.tolist(), strict=True))
        found = snapshot.read(lambda handle: _query(handle, name, ranges))
        return found[rows.name], found[columns.name], found[name]

    # Entries are stored in runs of `capacity`. They follow the rows unless a tile spans many of them.
    by_row = schema.cell_order == "row-major" and int(columns.tile or genes.length) >= genes.length
    size = snapshot.stored_bytes
    if by_row:
        tile = max(1, schema.capacity * 2 * cells.length // max(size, 1))
    return TiledMatrix(cells, genes, attribute.dtype, tile, size, meter, entries)


def _query(handle: Any, attribute: str, *ranges: list[tuple[int, int]]) -> Any:
    sparse = handle.schema.sparse
    query = handle.query(attrs=[attribute], coords=sparse, order="U" if sparse else "C")
    return query.multi_index[tuple([slice(low, high) for low, high in axis] for axis in ranges)]


class _TileTable(SourceTable):
    """A table written by `tiledb.from_pandas`, whose row i is cell or gene i."""

    def __init__(self, snapshot: Snapshot[Any], index: str | None) -> None:
        self._snapshot = snapshot
        schema = snapshot.handle.schema
        filled = snapshot.handle.nonempty_domain()
        self.length = int(filled[0][1]) + 1 if filled else 0
        self.ids = Ids(0, self.length)
        self.columns = [schema.attr(i).name for i in range(schema.nattr)]
        self._index = index if index in self.columns else None

    def read(self, column: str | None, start: int, stop: int) -> Values:
        name = self._index if column is None else column
        if name is None:
            return MemoryTable(self.length).read(None, start, stop)
        handle = self._snapshot.handle
        found = self._snapshot.read(lambda handle: _query(handle, name, [(start, max(start, stop - 1))]))
        values = found[name]
        attribute = handle.schema.attr(name)
        if handle.schema.sparse:
            values = values[np.argsort(found[handle.schema.domain.dim(0).name])]
        if len(values) < stop - start:
            raise DataError(f"its table has no {name!r} for some rows; build the collection again")
        array = to_arrow(np.asarray(np.ma.getdata(values)))
        if attribute.isnullable:
            array = array.take(pa.array(np.arange(len(array)), mask=np.ma.getmaskarray(values)))
        if attribute.enum_label and (enumeration := handle.enum(attribute.enum_label)).ordered:
            labels = to_arrow(enumeration.values())
            array = pa.DictionaryArray.from_arrays(pc.index_in(array, value_set=labels), labels, ordered=True)
        return Values(array[: stop - start], attribute.isnullable)
