"""Some cells as AnnData."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cellfeed import _checks as check
from cellfeed import _query
from cellfeed._batch.assembler import Batch
from cellfeed._connection import Connection
from cellfeed._dataset import InnerDataset, RemoteDataset
from cellfeed._internals import internals
from cellfeed._memory import Growing
from cellfeed._options import Order, Sequential, Weighted
from cellfeed._query import CellSelection
from cellfeed._sources import given_sources
from cellfeed._terminal import progress
from cellfeed._transport.calls import fetch, prepare
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, Exhausted, need, size_text, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

_NAME = "feed_name"
_BATCH = 8_192
_BATCH_BYTES = 4 << 20
_SAMPLED = 256  # Of the selected cells, which may be far larger than the rest.
_SHOWN_AS_THEY_ARE = ("misnamed_column", "mixed_kinds", "missing_numbers", "missing_labels")  # In a DataFrame.
_DENSE_FEATURES = 300  # A large panel of antibodies.
_BYTES_A_NAME = 80
_BYTES_A_VALUE = 8
_BYTES_A_COLUMN_INDEX = 4


class CellSample(NamedTuple):
    cells: int
    stratify: tuple[str, ...]
    seed: int

    @classmethod
    def of(cls, cells: Any, stratify: Any, seed: Any) -> "CellSample | None":
        if cells is None:
            if stratify is not None:
                raise Error("stratify does nothing by itself; pass sample=, the number of cells")
            return None
        count = check.whole("sample", cells, 1, limits.ROWS)
        return cls(count, check.texts("stratify", stratify), check.whole("seed", seed, 0, 2**64 - 1))


@dataclass(frozen=True)
class Reading:
    """What to read of each cell, as `Client.read` was given it."""

    connection: Connection
    dataset: str | None
    layer: str | None
    genes: Sequence[str] | None
    obs: Sequence[str]
    obsm: Sequence[str]
    modalities: Any
    allow: Any

    def read(self, cells: CellSelection, names: Any, sample: CellSample | None) -> Any:
        need("anndata", "server", "read")
        if cells.rows is not None and names is not None:
            raise Error("rows and names both list the cells; give one of them")
        asked = None if cells.rows is None else _query.row_numbers(cells.rows)
        if names is not None:
            cells = self._settled(cells)
            query = _query.query(self.dataset, self.layer, cells, allow=self._allowed)
            asked = _rows_named(self.connection, query, check.texts("names", names))
        if asked is not None:
            cells = replace(cells, rows=asked[np.sort(np.unique(asked, return_index=True)[1])])
        if sample is not None:
            cells = self._sampled(cells, sample)
            asked = None
        repeats = 0 if asked is None else len(asked) - len(cells.rows)
        stream = self._stream(cells, repeats)
        whole = _joined(stream)
        if asked is not None and repeats:
            found = whole["index"]
            order = np.argsort(found)
            whole = _picked(whole, order[found.searchsorted(asked[np.isin(asked, found)], sorter=order)])
        result = stream.to_anndata(whole)
        if self.layer is not None:
            result.var = _var(self._var_table(stream), stream.genes)
        for name in result.obs.select_dtypes("category"):
            result.obs[name] = result.obs[name].cat.remove_unused_categories()
        return result

    @property
    def _allowed(self) -> tuple[str, ...]:
        return (*check.allowed(self.allow), *_SHOWN_AS_THEY_ARE)

    def _settled(self, cells: CellSelection) -> CellSelection:
        """Kept to the sources that are served now, so that rows found in one call are the same cells in the next."""
        query = _query.query(self.dataset, self.layer, CellSelection(cells.sources), allow=self._allowed)
        _query.set_order(query, Sequential(), 0)
        prepared = prepare(self.connection, query)
        # Calls that name their sources are not told of what a folder leaves out.
        left_out = [Finding.of(finding) for finding in prepared.findings if finding.code == "unserved_data"]
        check.judge(left_out, dataset=prepared.dataset)
        return replace(cells, sources=given_sources(cells.sources).settled(prepared).saved())

    def _sampled(self, cells: CellSelection, sample: CellSample) -> CellSelection:
        cells = self._settled(cells)
        query = _query.query(self.dataset, self.layer, cells, allow=self._allowed)
        query.MergeFrom(pb.Query(labels=sample.stratify, seed=sample.seed))
        drawn = fetch(
            self.connection, pb.FetchRequest(query=query, table=pb.FetchRequest.SAMPLE, sample=sample.cells), "sampling"
        )
        return replace(cells, rows=drawn["feed_index"].to_numpy())

    def _stream(self, cells: CellSelection, repeats: int) -> RemoteDataset:
        """It refuses a result that would be too large. `repeats` is how many more rows that has than the selection."""
        query = _query.query(self.dataset, self.layer, cells, self.genes, self._allowed)
        query.obsm.extend(check.texts("obsm", self.obsm))
        _query.add_modalities(query, self.modalities)
        _query.set_order(query, Sequential(), 0)
        prepared = prepare(self.connection, query)
        n_cells = prepared.selected_cells + repeats
        others = _BYTES_A_NAME + _BYTES_A_VALUE * (len(check.items("obs", self.obs)) + 1)
        arrays = (field for field in prepared.fields if field.name.startswith("obsm/"))
        others += sum(math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in arrays)
        usual, most = _matrix_bytes(prepared)
        if prepared.selected_cells < prepared.dataset_cells and n_cells * (most + others) > limits.READ_BYTES:
            sample = next(iter(self._dataset(cells, _SAMPLED, Weighted(cells=_SAMPLED))))
            usual = _bytes_of_matrices(sample) / _SAMPLED
        _refuse_too_much(n_cells, n_cells * (usual + others))
        return self._dataset(cells, int(min(_BATCH_BYTES / (usual + others) + 1, _BATCH)), Sequential())

    def _dataset(self, cells: CellSelection, batch_size: int, order: Order) -> RemoteDataset:
        return InnerDataset(
            self.connection,
            self.dataset,
            **cells.keywords(),
            layer=self.layer,
            genes=self.genes,
            obs=[*check.items("obs", self.obs), _NAME],
            obsm=self.obsm,
            modalities=self.modalities,
            allow=self._allowed if isinstance(order, Sequential) else (*self._allowed, "repeated_reads"),
            batch_size=batch_size,
            order=order,
            rank=0,
            world_size=1,
            layout="scipy",
            dtype="stored",
        )

    def _var_table(self, stream: RemoteDataset) -> pa.Table:
        cells = CellSelection(internals(stream).sources.saved())
        query = _query.query(self.dataset, self.layer, cells, allow=self._allowed)
        return fetch(self.connection, pb.FetchRequest(query=query, table=pb.FetchRequest.VAR), "var")


def _rows_named(connection: Connection, query: pb.Query, names: tuple[str, ...]) -> Array:
    limits.within("the number of names", len(names), limits.NAMES, "select with where= or obs_file")
    if not names:
        raise Error("names is empty; list at least one, or pass None for all")
    found = fetch(
        connection, pb.FetchRequest(query=query, table=pb.FetchRequest.NAMED, names=names), "finding the names"
    )
    places = pc.index_in(pa.array(names, pa.large_string()), found[_NAME])
    if places.null_count:
        unknown = [name for name, place in zip(names, places.to_pylist(), strict=True) if place is None]
        among = "selected cell" if query.selection.ByteSize() else "cell"
        raise Error(f"no {among} has {len(unknown):,} of the names: {some(unknown)}; check them against obs()")
    counts = pc.value_counts(found[_NAME])
    if len(shared := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
        remedy = "choose a source with where=\"feed_source == '...'\", or give rows="
        raise Error(f"several cells are named {some(shared.to_pylist())}; {remedy}")
    return found["feed_index"].take(places).to_numpy()


def _matrix_bytes(prepared: pb.Prepared) -> tuple[float, float]:
    """What a cell's matrices take: by the mean of the whole dataset, and at the most."""
    usual = 0.0
    most = 0.0
    for field in (field for field in prepared.fields if field.packed):
        entry = np.dtype(field.dtype).itemsize + _BYTES_A_COLUMN_INDEX
        width = len(field.features) or len(prepared.genes)
        # Where a modality is wide it is sparse, and is taken to be no fuller than X.
        usual += entry * min(width, max(prepared.row_entries, _DENSE_FEATURES if field.features else 0))
        most += entry * width
    return usual, most


def _bytes_of_matrices(batch: Batch) -> int:
    matrices = [batch["X"]] if "X" in batch else []
    return sum(one.data.nbytes + one.indices.nbytes for one in [*matrices, *batch.get("modalities", {}).values()])


def _refuse_too_much(n_cells: int, size: float) -> None:
    if size > limits.READ_BYTES:
        raise Exhausted(
            f"these {n_cells:,} cells would take about {size_text(size)}, past the limit of "
            f"{size_text(limits.READ_BYTES)}; select fewer cells or genes, or stream them with RemoteDataset"
        )


class _Joining:
    """One part of many batches, end to end: a dict of parts, a matrix, an array or a list."""

    def __init__(self, first: Any) -> None:
        self._first = type(first)
        self._texts: list[str] = []
        self._parts: dict[str, _Joining] = {}
        if isinstance(first, np.ndarray):
            self._values = Growing(first.dtype, first.shape[1:])
        self._width = first.shape[1] if sparse.issparse(first) else 0

    def add(self, part: Any) -> None:
        if sparse.issparse(part):
            part = {"data": part.data, "indices": part.indices, "lengths": np.diff(part.indptr)}
        if isinstance(part, list):
            self._texts += part
        elif isinstance(part, np.ndarray):
            self._values.append(part)
        else:
            for name, inner in part.items():
                if name not in self._parts:
                    self._parts[name] = _Joining(inner)
                self._parts[name].add(inner)

    def whole(self) -> Any:
        if self._first in (list, np.ndarray):
            return self._texts if self._first is list else self._values.array
        parts = {name: part.whole() for name, part in self._parts.items()}
        if self._first is dict:
            return parts
        indptr = np.concatenate(([0], parts["lengths"].cumsum())).astype(np.int32)  # The limit keeps it small.
        return sparse.csr_matrix((parts["data"], parts["indices"], indptr), (len(indptr) - 1, self._width), copy=False)


def _joined(cells: RemoteDataset) -> Batch:
    """All of its batches as one."""
    joining = _Joining({})
    done = 0
    size = 0
    with progress("reading") as advance:
        for batch in cells:
            done += len(batch["index"])
            size += _bytes_of_matrices(batch)
            if size > limits.READ_BYTES:
                _refuse_too_much(cells.n_cells, size * cells.n_cells / done)
            joining.add(batch)
            advance(done, cells.n_cells)
    return joining.whole()


def _picked(part: Any, places: Array) -> Any:
    if isinstance(part, dict):
        return {name: _picked(inner, places) for name, inner in part.items()}
    return np.array(part, object)[places].tolist() if isinstance(part, list) else part[places]


def _var(table: pa.Table, genes: list[str]) -> Any:
    if table["feed_gene"].to_pylist() != genes:
        table = table.take(pc.index_in(pa.array(genes, table["feed_gene"].type), table["feed_gene"]))
    var = table.drop_columns("feed_gene").to_pandas()
    return var.reindex(range(len(genes))).set_axis(np.array(genes, object))
