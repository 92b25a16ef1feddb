"""Some cells as AnnData."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed import _checks as check
from cellfeed import _query
from cellfeed._connection import Connection
from cellfeed._dataset import InnerDataset, RemoteDataset
from cellfeed._internals import internals
from cellfeed._options import Sequential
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
_SHOWN_AS_THEY_ARE = ("misnamed_column", "mixed_kinds", "missing_numbers", "missing_labels")  # In a DataFrame.
_DENSE_FEATURES = 300  # A large panel of antibodies.
_BYTES_A_NAME = 80
_BYTES_A_VALUE = 8
_BYTES_A_COLUMN_INDEX = 4


@dataclass(frozen=True)
class Reading:
    """What to read of each cell, as `Client.read` was given it."""

    connection: Connection
    dataset: str | None
    layer: str | None
    genes: Sequence[str] | None
    obs: Sequence[str]
    modalities: Any
    allow: Any

    def read(self, cells: CellSelection, names: Any) -> Any:
        need("anndata", "server", "read")
        if cells.rows is not None and names is not None:
            raise Error("rows and names both list the cells; give one of them")
        asked = None if cells.rows is None else _query.row_numbers(cells.rows)
        if names is not None:
            cells = self._settled(cells)
            query = _query.query(self.dataset, self.layer, cells, allow=self._allowed)
            asked = _rows_named(self.connection, query, check.texts("names", names))
        if asked is not None:
            cells = replace(cells, rows=np.unique(asked))
        result, found = self._joined(self._stream(cells, asked))
        if asked is not None:
            result = result[np.searchsorted(found, asked[np.isin(asked, found)])].copy()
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

    def _stream(self, cells: CellSelection, asked: Array | None) -> RemoteDataset:
        columns = [*check.items("obs", self.obs), _NAME]
        query = _query.query(self.dataset, self.layer, cells, self.genes, self._allowed)
        _query.add_modalities(query, self.modalities)
        _refuse_too_much(self.connection, query, len(columns), asked)
        return InnerDataset(
            self.connection,
            self.dataset,
            **cells.keywords(),
            layer=self.layer,
            genes=self.genes,
            obs=columns,
            modalities=self.modalities,
            allow=self._allowed,
            batch_size=_BATCH,
            order=Sequential(),
            rank=0,
            world_size=1,
            layout="scipy",
            dtype="stored",
        )

    def _joined(self, stream: RemoteDataset) -> tuple[Any, Array]:
        """All of its batches as one AnnData, and their row numbers."""
        parts, rows = _batches(stream)
        stack = need("scipy.sparse", "server", "read").vstack
        result = need("anndata", "server", "read").AnnData(
            None if self.layer is None else stack([part.X for part in parts], "csr"),
            obs=need("pandas", "server", "read").concat([part.obs for part in parts]),
            var=None if self.layer is None else _var(self._var_table(stream), stream.genes),
            obsm={name: stack([part.obsm[name] for part in parts], "csr") for name in stream.features},
            uns={"features": stream.features} if stream.features else None,
        )
        return result, rows

    def _var_table(self, stream: RemoteDataset) -> pa.Table:
        cells = CellSelection(internals(stream).sources.saved())
        query = _query.query(self.dataset, self.layer, cells, allow=self._allowed)
        return fetch(self.connection, query, pb.FetchRequest.VAR, "var")


def _rows_named(connection: Connection, query: pb.Query, names: tuple[str, ...]) -> Array:
    limits.within("the number of names", len(names), limits.NAMES, "select with where= or obs_file")
    if not names:
        raise Error("names is empty; list at least one, or pass None for all")
    found = fetch(connection, query, pb.FetchRequest.NAMED, "finding the names", names)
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


def _refuse_too_much(connection: Connection, query: pb.Query, n_columns: int, asked: Array | None) -> None:
    _query.set_order(query, Sequential(), 0)
    prepared = prepare(connection, query)
    n_cells = prepared.selected_cells + (0 if asked is None else len(asked) - len(np.unique(asked)))
    entry = sum(
        np.dtype(field.dtype).itemsize + _BYTES_A_COLUMN_INDEX for field in prepared.fields if field.name == "X"
    )
    # Where a modality is wide it is sparse, and is taken to be no fuller than X.
    widths = [min(len(field.features), max(prepared.row_entries, _DENSE_FEATURES)) for field in prepared.fields]
    others = sum(widths) * (_BYTES_A_VALUE + _BYTES_A_COLUMN_INDEX)
    size = n_cells * (prepared.row_entries * entry + others + _BYTES_A_NAME + _BYTES_A_VALUE * n_columns)
    if size > limits.READ_BYTES:
        raise Exhausted(
            f"these {n_cells:,} cells would take about {size_text(size)}, past the limit of "
            f"{size_text(limits.READ_BYTES)}; select fewer cells or genes, or stream them with RemoteDataset"
        )


def _batches(cells: RemoteDataset) -> tuple[list[Any], Array]:
    """Each batch as AnnData, and all their row numbers."""
    parts = []
    rows = []
    with progress("reading") as advance:
        for batch in cells:
            parts.append(cells.to_anndata(batch))
            rows.append(batch["index"])
            advance(len(rows) * _BATCH, cells.n_cells)
    return parts, np.concatenate(rows)


def _var(table: pa.Table, genes: list[str]) -> Any:
    if table["feed_gene"].to_pylist() != genes:
        table = table.take(pc.index_in(pa.array(genes, table["feed_gene"].type), table["feed_gene"]))
    var = table.drop_columns("feed_gene").to_pandas()
    return var.reindex(range(len(genes))).set_axis(np.array(genes, object))
