"""TileDB-SOMA experiments, the cells that one of their arrays lacks, and what a CELLxGENE Census adds to one."""

import json
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, nearest, need, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import (
    Layer,
    Matrix,
    Meter,
    Presence,
    Source,
    SourceTable,
    Stored,
    Values,
    expand_ranges,
)
from cellfeed_server.sources.empty_runs import Rows, merged
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.tiledb.tiled import (
    FEW_EMPTY_CELLS,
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
    watch,
)
from cellfeed_server.sources.matrices.dense import DenseMatrix
from cellfeed_server.sources.matrices.sparse import Densified
from cellfeed_server.sources.storage.faults import passing_faults

soma = need("tiledbsoma", "soma", "reading a SOMA store")
_JOINID = "soma_joinid"
_RECORDED_INDEX = "soma_dataframe_original_index_name"
_NAMES_SAMPLED = 1000
_LISTED_IDS = 1024
_DISTINCT_SHARE = 0.9  # Names may repeat, as gene symbols do, but labels repeat far more.
_MOST_APPENDS = 32  # Each that is looked into costs two openings of obs and a read.
_PROBES = 8
_PRESENCE = "feature_dataset_presence_matrix"
_COUNTS = "raw"
_LAYERS = {"raw", "normalized"}
_DATASETS = "census_info/datasets"


@cache
def _context(config: Config) -> Any:
    """Each context has thread pools of its own, so sources with equal settings share one."""
    return soma.SOMATileDBContext(tiledb_config=dict(config))


@passing_faults()
def open_soma(uri: str, options: SourceOptions) -> Source:
    return _Opening(uri, options).source()


class _Opening:
    def __init__(self, uri: str, options: SourceOptions) -> None:
        self._uri = uri
        self._options = options
        self._timestamp = pin(options)
        self._meter = Meter()
        context = _context(context_config(uri, options))
        self._how = {"context": context, "tiledb_timestamp": self._timestamp}
        self._snapshots: list[Snapshot[Any]] = []
        self._arrays: dict[Matrix | Stored, tuple[Snapshot[Any], Ids]] = {}  # With the ids of each one's columns.
        self._tables: list[_SomaTable] = []

    def source(self) -> Source:
        with soma.open(self._uri, "r", **self._how) as experiment:
            if not isinstance(experiment, soma.Experiment):
                raise DataError(f"it is a {type(experiment).__name__}, not an Experiment; give the experiment's path")
            names = [name for name in experiment.ms if name != "raw"] or list(experiment.ms)
            name = self._options.measurement or ("RNA" if "RNA" in names or not names else names[0])
            if self._options.measurement is None and len(names) > 1 and name != "RNA":
                raise DataError(f"it has several measurements ({some(names)}); choose one with the option measurement")
            if name not in experiment.ms:
                raise DataError(f"it has no measurement {name!r}; {nearest(name, experiment.ms)}")
            obs = self._table(experiment.obs, "obs_id")
            measurement = experiment.ms[name]
            layers = self._layers(measurement, obs)
            presence = self._presence(measurement) if _PRESENCE in measurement else None
            if "X" not in layers and ("data" in layers or len(layers) == 1):
                layers["X"] = layers.get("data") or next(iter(layers.values()))
            if name != "raw" and "raw" in experiment.ms and (raw := self._layers(experiment.ms["raw"], obs)):
                layers.setdefault("raw", raw.get("data") or next(iter(raw.values())))
            arrays = measurement.get("obsm", {})
            obsm = {key: self._obsm(arrays[key], obs.ids) for key in arrays}
            stored = measurement.get("obsp", {})
            graphs = {key: partial(self._graph, stored.members()[key][0], obs.ids) for key in stored}
        version, check = watch(self._snapshots)
        if own_names := [table.index for table in self._tables if table.own_index]:
            version = digest(version, *own_names)  # A disk cache may hold the names that other columns gave.
        source = Source("soma", obs, layers, obsm, version, check, self._meter, self._findings(obs, layers, obsm))
        source.default_layer = default_layer(layers)
        source.presence = presence
        source.graphs = dict(graphs)
        return source

    def _presence(self, measurement: Any) -> Callable[[], Presence]:
        """For the measurement whose var was opened last."""

        def open_array(uri: str) -> Any:
            with suppress(soma.DoesNotExistError):
                return soma.open(uri, "r", **self._how)
            return None

        matrix = measurement[_PRESENCE].uri
        genes = self._tables[-1].ids
        return partial(read_presence, self._uri, matrix, genes, open_array)

    def _findings(self, obs: "_SomaTable", layers: dict[str, Layer], obsm: dict[str, Stored]) -> Findings:
        findings = Findings()
        uri = obs.snapshot.handle.uri

        def last_id_at(time: int) -> int:
            with soma.DataFrame.open(uri, "r", context=self._how["context"], tiledb_timestamp=time) as table:
                return int(table.non_empty_domain()[0][1])

        finder = SomaGaps(obs.snapshot, obs.ids, last_id_at)

        @cache
        def unwritten(array: Matrix | Stored) -> list[Rows]:
            snapshot, columns = self._arrays[array]
            layer = array if isinstance(array, Matrix) else None
            return finder.of(snapshot, columns, layer, partial(self._was_ingested, obs, snapshot))

        parts: dict[Subject, Matrix | Stored] = {Subject("layer", name): layer.matrix for name, layer in layers.items()}
        for subject, array in (parts | {Subject("obsm", name): array for name, array in obsm.items()}).items():
            note_unwritten(findings, subject, unwritten(array), self._arrays[array][0].handle.is_sparse)
        for table in self._tables:
            if table.own_index:
                cause = f"the names in its {table.snapshot.handle.uri.rpartition('/')[2]} are from {table.index!r}"
                findings.add(Finding("read_as", cause))
        return findings

    def _was_ingested(self, obs: "_SomaTable", layer: Snapshot[Any]) -> bool:
        """Whether one call of `from_anndata` made all the cells and the layer. It lists a layer only once written."""
        writes = obs.snapshot.writes()
        collection, _, name = layer.handle.uri.rstrip("/").rpartition("/")
        if _RECORDED_INDEX not in obs.snapshot.handle.metadata or len(writes) != 1:
            return False
        beside = (one for one in self._snapshots if one.handle.uri.startswith(f"{collection}/"))
        began = min(snapshot.created() for snapshot in beside)
        if writes[0][1] > began or len(layer.writes()) != 1:
            return False
        with soma.Collection.open(collection, "r", context=self._how["context"], tiledb_timestamp=began) as first:
            return name in list(first)

    def _table(self, frame: Any, usual_index: str) -> "_SomaTable":
        self._tables.append(_SomaTable(self._snapshot(frame), usual_index))
        return self._tables[-1]

    def _snapshot(self, array: Any) -> Snapshot[Any]:
        kind = type(array)
        uri = array.uri
        timestamp = self._timestamp

        def open_with(config: Config) -> Any:
            return kind.open(uri, "r", context=_context(config), tiledb_timestamp=timestamp)

        self._snapshots.append(Snapshot(uri, self._options, timestamp, open_with))
        return self._snapshots[-1]

    def _layers(self, measurement: Any, obs: "_SomaTable") -> dict[str, Layer]:
        var = self._table(measurement.var, "var_id")
        layers = {}
        for name in measurement.get("X", ()):
            snapshot = self._snapshot(measurement["X"][name])
            array = self._array(snapshot, obs.ids, var.ids)
            layers[name] = Layer(array if isinstance(array, Matrix) else DenseMatrix(name, array), var)
            self._arrays[layers[name].matrix] = snapshot, var.ids
        return layers

    def _graph(self, uri: str, cells: Ids) -> Matrix:
        """It is no part of the store's version, and is read as it was at the same time as the rest."""
        with passing_faults(), soma.open(uri, "r", **self._how) as array:
            found = self._array(self._snapshot(array), cells, cells)
        return found if isinstance(found, Matrix) else DenseMatrix("obsp", found)

    def _obsm(self, array: Any, cells: Ids) -> Stored:
        # Old stores report a shape of 2^31 or more.
        width = array.shape[1] if array.shape[1] < 2**31 - 2 else array.non_empty_domain()[1][1] + 1
        snapshot = self._snapshot(array)
        columns = Ids(0, width)
        found = self._array(snapshot, cells, columns)
        stored = Densified(found) if isinstance(found, Matrix) else found
        self._arrays[stored] = snapshot, columns
        return stored

    def _array(self, snapshot: Snapshot[Any], cells: Ids, genes: Ids) -> Matrix | Stored:
        array = snapshot.handle
        dtype = array.schema.field("soma_data").type.to_pandas_dtype()
        dimensions = json.loads(array.schema_config_options().dims)
        tile, tile_width = (int(dimensions[name]["tile"]) for name in ("soma_dim_0", "soma_dim_1"))
        if not array.is_sparse:

            def box(rows: tuple[int, int], columns: tuple[int, int]) -> Array:
                return snapshot.read(lambda handle: handle.read((slice(*rows), slice(*columns))).to_numpy())

            return TiledDense(cells, genes, dtype, (tile, tile_width), self._meter, box)

        def entries(firsts: Array, lasts: Array) -> Entries:
            def read(handle: Any) -> list[pa.Table]:
                if len(firsts) > 1 and (lasts - firsts).sum() < _LISTED_IDS:
                    return list(handle.read((expand_ranges(firsts, lasts + 1),)).tables())
                ranges = map(slice, firsts.tolist(), lasts.tolist())
                return [table for rows in ranges for table in handle.read((rows,)).tables()]

            table = pa.concat_tables([array_schema.empty_table(), *snapshot.read(read)], promote_options="permissive")
            rows, columns, values = (table[name].to_numpy() for name in ("soma_dim_0", "soma_dim_1", "soma_data"))
            return rows, columns, values

        array_schema = array.schema
        return TiledMatrix(cells, genes, dtype, tile, snapshot.stored_bytes, self._meter, entries)


class _SomaTable(SourceTable):
    def __init__(self, snapshot: Snapshot[Any], usual_index: str) -> None:
        self.snapshot = snapshot
        self._schema = snapshot.handle.schema
        self.ids = Ids.of(
            snapshot.read(lambda handle: handle.read(column_names=[_JOINID]).concat())[_JOINID].to_numpy()
        )
        self.length = self.ids.length
        self.columns = list(self._schema.names)
        metadata = snapshot.handle.metadata
        try:
            recorded = json.loads(metadata.get(_RECORDED_INDEX, "null"))
        except ValueError:
            recorded = None
        usual = self._first_of(usual_index, recorded, "feature_id" if usual_index == "var_id" else None)
        ingested = _RECORDED_INDEX in metadata
        self.index = self._first_of(recorded, usual) or (self._id_column() if ingested else None) or _JOINID
        self.own_index = self.index != (usual or _JOINID)

    def _first_of(self, *names: str | None) -> str | None:
        return next((name for name in names if name in self.columns), None)

    def _id_column(self) -> str | None:
        """`from_anndata` does not record `obs_id_name` or `var_id_name`. It puts an index before the other columns."""
        count = min(self.length, _NAMES_SAMPLED)
        for name in self.columns:
            if self._schema.field(name).type in (pa.string(), pa.large_string()):
                values = self.read(name, 0, count).array
                if not values.null_count and len(values.unique()) >= _DISTINCT_SHARE * count:
                    return name
        return None

    def read(self, column: str | None, start: int, stop: int) -> Values:
        name = self.index if column is None else column
        if start == stop:
            return Values(pa.array([], self._schema.field(name).type))
        low, high = self.ids.span(start, stop)

        def read(handle: Any) -> pa.Table:
            wanted = list({_JOINID, name})
            if handle.index_column_names[0] == _JOINID:
                return handle.read((slice(low, high),), column_names=wanted).concat()
            return handle.read(column_names=wanted, value_filter=f"{_JOINID} >= {low} and {_JOINID} <= {high}").concat()

        table = self.snapshot.read(read)
        ids = table[_JOINID].to_numpy()
        values = table[name].unify_dictionaries().combine_chunks()
        if len(ids) != stop - start:
            raise DataError("a table has lost rows since it was opened; restart the server on a whole copy")
        return Values(values if (ids[1:] > ids[:-1]).all() else values.take(np.argsort(ids)))


class SomaGaps:
    """`last_id_at` gives the highest id that obs had at a time. Only bounds and a few rows of an array are read."""

    def __init__(self, obs: Snapshot[Any], cells: Ids, last_id_at: Callable[[int], int]) -> None:
        self._cells = cells
        self._last_id_at = cache(last_id_at)
        self._writes = obs.writes() if obs.handle.index_column_names[0] == "soma_joinid" else []

    def of(self, array: Snapshot[Any], columns: Ids, layer: Matrix | None, is_whole: Callable[[], bool]) -> list[Rows]:
        """`layer` is None for an obsm. `is_whole` says that a sparse array's writer is known to have finished."""
        n_cells = self._cells.length
        bounds = array.read(lambda handle: handle.non_empty_domain()) if array.writes() else None
        if bounds is None:
            return [(0, n_cells)] if n_cells and columns.length else []
        written = self._cells.between(*bounds[0])
        if not array.handle.is_sparse:
            return gaps([(written, columns.between(*bounds[1]))], (n_cells, columns.length))
        appended = [rows for rows in self._appended_without(array) if self._is_empty(array, rows)]
        probed = [self._widened(array, rows) for rows in self._probes(array) if self._is_empty(array, rows)]
        suspects = merged([*long_gaps([written], n_cells), *probed])
        if suspects and layer is not None:
            suspects = [] if is_whole() else among_filled_cells(layer, suspects)
        return merged([*appended, *suspects])

    def _widened(self, array: Snapshot[Any], rows: Rows) -> Rows:
        """The whole of the empty run that some rows lie in."""
        start, stop = rows
        later = range(stop + 1, self._cells.length + 1)
        before = bisect_left(range(start), True, key=lambda first: self._is_empty(array, (first, start)))
        after = bisect_left(later, True, key=lambda end: not self._is_empty(array, (stop, end)))
        return before, stop + after

    def _appended_without(self, array: Snapshot[Any]) -> list[Rows]:
        """The rows of each write to obs that no write to the array followed before the next."""
        times = sorted({last for _, last in self._writes})
        own = sorted(last for _, last in array.writes())
        followed = [bisect_left(own, time) for time in times] + [len(own)]
        alone = [i for i in range(len(times)) if followed[i] == followed[i + 1]] if len(times) > 1 else []
        found = []
        for i in alone[:: max(1, -(-len(alone) // _MOST_APPENDS))]:
            first = self._last_id_at(times[i - 1]) + 1 if i else self._cells.first
            found.append(self._cells.between(first, self._last_id_at(times[i])))
        return [(start, stop) for start, stop in found if start < stop]

    def _probes(self, array: Snapshot[Any]) -> list[Rows]:
        """Some runs spread over the store, where consolidation or an array's own writes may hide a gap."""
        length = FEW_EMPTY_CELLS + 1
        consolidated = any(first != last for first, last in self._writes)
        if not (consolidated or len(array.writes()) > len(self._writes)) or self._cells.length < length:
            return []
        starts = np.unique(np.linspace(0, self._cells.length - length, _PROBES + 2).astype(np.int64)[1:-1])
        return [(start, start + length) for start in starts.tolist()]

    def _is_empty(self, array: Snapshot[Any], rows: Rows) -> bool:
        def empty(start: int, stop: int) -> bool:
            wanted = (slice(*self._cells.span(start, stop)),)
            return array.read(lambda handle: not any(map(len, handle.read(wanted).tables())))

        # Rows that were written mostly show it in the first, which is far cheaper to read than all.
        return empty(rows[0], rows[0] + 1) and empty(*rows)


def default_layer(layers: Collection[str]) -> str | None:
    return _COUNTS if set(layers) == _LAYERS else None


@passing_faults()
def read_presence(experiment: str, matrix: str, genes: Ids, open_array: Callable[[str], Any]) -> Presence:
    """The matrix's rows are the `soma_joinid` of a table beside the experiments."""
    table_uri = f"{experiment.rstrip('/').rsplit('/', 2)[0]}/{_DATASETS}"
    if (frame := open_array(table_uri)) is None:
        raise DataError(f"its presence matrix needs the Census's {_DATASETS}, two folders above it; copy that too")
    with frame:
        datasets = frame.read(column_names=["soma_joinid", "dataset_id"]).concat().sort_by("soma_joinid")
    ids = Ids.of(datasets["soma_joinid"].to_numpy())
    measured = np.zeros((len(datasets), genes.length), np.bool_)
    with open_array(matrix) as array:
        for part in array.read().tables():
            rows = ids.rows(part["soma_dim_0"].to_numpy())
            columns = genes.rows(part["soma_dim_1"].to_numpy())
            kept = (rows >= 0) & (columns >= 0) & (part["soma_data"].to_numpy() != 0)
            measured[rows[kept], columns[kept]] = True
    listed = measured.any(1)  # The others are datasets of other organisms.
    return Presence(datasets["dataset_id"].filter(listed).to_pylist(), measured[listed])
