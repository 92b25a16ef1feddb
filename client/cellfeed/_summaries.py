"""Gene statistics and pseudobulk, from sums that the servers take."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._memory import Growing
from cellfeed._steps.pipeline import Pipeline
from cellfeed._steps.scale import Log1p, Normalize
from cellfeed._terminal import progress
from cellfeed._transport import calls
from cellfeed._transport.calls import ask_in_parts, heed
from cellfeed._transport.endpoints import Endpoint
from cellfeed_proto import frames
from cellfeed_proto.bins import BINS_AN_OCTAVE, OCTAVES, value_of
from cellfeed_proto.errors import Error, need, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.moments import Moments
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

_FUNCTIONS = ("sum", "mean", "var", "count_nonzero")
_ROUNDING = 1e-12  # Of a sum that is made from a mean.
Collected = TypeVar("Collected")


@dataclass
class GroupSums:
    """All have a row for each group."""

    labels: dict[str, pa.ChunkedArray]
    cells: Array
    measured: Array  # By gene, the cells that were measured for it.
    sums: Array  # By gene; or for moments, by the fields of `Moments` and then by gene.

    def moments(self, group: int) -> Moments:
        """Without the zeros."""
        return Moments(*self.sums[group])

    def over_measured(self, group: int) -> Moments:
        """With a zero for each other cell that was measured for the gene. A stored value shows that a cell was."""
        stored = self.moments(group)
        return stored.with_zeros(np.maximum(self.measured[group], stored.n))


class _Arriving:
    """One replica's sums, which come a few groups at a time."""

    def __init__(self, n_genes: int, moments: bool) -> None:
        self._labels: list[pa.Table] = []
        self._sums = Growing(np.float64, (len(Moments._fields), n_genes) if moments else (n_genes,))
        self._measured = Growing(np.uint8, (n_genes,))  # It is widened as far as the largest group needs.

    def add(self, table: pa.Table) -> None:
        measured = table["measured"].chunk(0).flatten().to_numpy().reshape(len(table), -1)
        needed = np.promote_types(self._measured.array.dtype, np.min_scalar_type(measured.max(initial=0)))
        self._measured.array = self._measured.array.astype(needed, copy=False)
        self._measured.append(measured)
        self._sums.append(table["sums"].chunk(0).flatten().to_numpy().reshape(len(table), *self._sums.array.shape[1:]))
        # A copy, since a part of a table keeps the whole reply.
        self._labels.append(table.drop_columns(["measured", "sums"]).take(np.arange(len(table))))

    def whole(self) -> GroupSums:
        table = pa.concat_tables(self._labels)
        labels = {name.removeprefix("labels/"): table[name] for name in table.column_names if name != "cells"}
        return GroupSums(labels, table["cells"].to_numpy().copy(), self._measured.array, self._sums.array)


class Summer:
    """Any number of passes over one query's cells, which fail if the data changes between them."""

    def __init__(self, connection: Connection, query: pb.Query, prepared: pb.Prepared) -> None:
        self._connection = connection
        self._query = query
        self.prepared = prepared
        self.genes = pa.array(list(prepared.genes), pa.large_string())
        self._told = set(map(Finding.of, prepared.findings))

    def judge(self, own: Iterable[Finding] = ()) -> None:
        """Call before the first pass, with the findings of whatever will use the sums."""
        check.judge([*map(Finding.of, self.prepared.findings), *own], self.prepared.allowed, self.prepared.dataset)

    def sum(self, title: str, moments: bool = True, **steps: Any) -> GroupSums:
        """`steps` are fields of SumRequest."""

        def collect(tables: Iterator[pa.Table]) -> _Arriving:
            pieces = _Arriving(len(self.genes), moments)
            for table in tables:
                pieces.add(table)
            return pieces

        parts = self._pass(title, collect, moments=moments, **steps)
        return reduce(_merged, (parts.pop(0).whole() for _ in range(len(parts))))

    def histogram(self, title: str, octaves: bytes, **steps: Any) -> tuple[Array, Array]:
        """The ascending places of the bins that hold values, and the running count of those. A place may repeat."""
        parts = self._pass(title, list, histogram=octaves, **steps)
        table = pa.concat_tables(table for part in parts for table in part).sort_by("place")
        return table["place"].to_numpy(), table["count"].to_numpy().cumsum()

    def _pass(self, title: str, collect: Callable[[Iterator[pa.Table]], Collected], **fields: Any) -> list[Collected]:
        """What `collect` makes of each replica's tables."""
        about = {"query": self._query, "digests": self.prepared.digests, "paging": self.prepared.paging}
        reached = dict[int, tuple[int, int]]()
        lock = threading.Lock()

        def tables(endpoint: Endpoint, part: pb.StreamRequest.Part, stop: threading.Event) -> Iterator[pa.Table]:
            request = pb.SumRequest(**about, part=part, **fields)  # type: ignore[arg-type]
            for reply in calls.replies(self._connection, endpoint, "Sum", request, pb.FetchResponse):
                if stop.is_set():
                    break
                if data := reply.table:
                    yield frames.read_table(data)
                with lock:
                    heed(reply, self._told)
                    reached[part.index] = reply.progress.done, reply.progress.total
                    advance(*map(sum, zip(*reached.values(), strict=True)))

        with progress(title) as advance:
            return ask_in_parts(self._connection, not self.prepared.paging, lambda *asked: collect(tables(*asked)))


def _merged(total: GroupSums, part: GroupSums) -> GroupSums:
    total.cells += part.cells
    total.measured = np.add(total.measured, part.measured, dtype=np.min_scalar_type(total.cells.max()))
    if total.sums.ndim == 2:
        total.sums += part.sums
    else:
        for group in range(len(total.sums)):
            total.sums[group] = total.moments(group).merged(part.moments(group))
    return total


def scaling(preprocess: Any, call: str) -> Pipeline:
    pipeline = Pipeline(preprocess, has_matrix=True)
    if others := [type(step).__name__ for step in pipeline.steps if not isinstance(step, Normalize | Log1p)]:
        raise Error(f"{others[0]} has no mean; {call} takes only Normalize() and Log1p()")
    return pipeline


def _judged_steps(summer: Summer, pipeline: Pipeline) -> dict[str, Any]:
    """As fields of SumRequest."""
    summer.judge(pipeline.findings(summer.prepared.scales))
    recipe = pipeline.recipe
    return {"target_sum": recipe.target_sum or 0, "total_of_genes": recipe.total_of_genes, "log1p": recipe.log}


def gene_stats(summer: Summer, pipeline: Pipeline, measured_only: bool, nonzero_median: bool) -> pa.Table:
    steps = _judged_steps(summer, pipeline)
    found = summer.sum("gene statistics", ignore_presence=not measured_only, **steps)
    stored = found.moments(0)
    counted = found.over_measured(0) if measured_only else stored.with_zeros(found.cells[0])
    mean, variance = counted.mean_and_variance()
    detected = stored.n.astype(np.int64)
    columns = {"mean": mean, "variance": variance, "detected": detected, "measured": found.measured[0].astype(np.int64)}
    if nonzero_median:
        columns["nonzero_median"] = np.where(np.isnan(stored.mean), np.nan, _nonzero_medians(summer, steps))
    return pa.table({"gene": summer.genes, **columns})


def _nonzero_medians(summer: Summer, steps: dict[str, Any]) -> Array:
    """One pass finds the octaves of each gene's two middle values, and the next their bins."""
    n_genes = len(summer.genes)
    places, running = summer.histogram("medians, pass 1 of 2", b"", **steps)
    if not len(places):
        return np.full(n_genes, np.nan)
    edges = _counted_before(places, running, np.arange(n_genes + 1) * OCTAVES)
    counts = np.diff(edges)
    middles = edges[:-1, None] + np.column_stack([(counts - 1) // 2, counts // 2])
    octaves = _holding(places, running, middles)
    within = middles - _counted_before(places, running, octaves)

    places, running = summer.histogram("medians, pass 2 of 2", (octaves % OCTAVES).astype(np.uint8).tobytes(), **steps)
    firsts = np.arange(2 * n_genes).reshape(-1, 2) * BINS_AN_OCTAVE
    bins = _holding(places, running, _counted_before(places, running, firsts) + within) % BINS_AN_OCTAVE
    return np.where(counts > 0, value_of(octaves % OCTAVES * BINS_AN_OCTAVE + bins).mean(axis=1), np.nan)


def _counted_before(places: Array, running: Array, wanted: Array) -> Array:
    return np.append(0, running)[places.searchsorted(wanted)]


def _holding(places: Array, running: Array, ranks: Array) -> Array:
    """The places of the values of these ranks, which count from 0."""
    return places.take(running.searchsorted(ranks, "right"), mode="clip")


def check_aggregate(by: Any, func: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    columns = check.texts("by", by)
    if len(set(columns)) < len(columns) or "n_cells" in columns:
        raise Error("by needs each obs column named once, and none named 'n_cells'")
    functions = tuple(check.choice("func", name, _FUNCTIONS) for name in check.items("func", func))
    if func is not None and not functions:
        raise Error(f"func is empty; list any of {some(_FUNCTIONS)}, or pass None for means in X")
    return columns, functions


def aggregate(summer: Summer, pipeline: Pipeline, functions: tuple[str, ...]) -> Any:
    anndata, pandas = (need(module, "server", "aggregate") for module in ("anndata", "pandas"))
    needs_moments = "var" in functions or "count_nonzero" in functions
    found = summer.sum("pseudobulk", moments=needs_moments, **_judged_steps(summer, pipeline))
    layers = _from_moments(found, functions) if needs_moments else _from_sums(found, functions or ("mean",))
    labels = {name: column.to_pylist() for name, column in found.labels.items()}
    names = ["_".join(map(str, group)) for group in zip(*labels.values(), strict=True)] or ["all"]
    obs = {name: pandas.Categorical(values) for name, values in labels.items()}
    index = anndata.utils.make_index_unique(pandas.Index(names, dtype=object))
    return anndata.AnnData(
        None if functions else layers.pop("mean"),
        obs=pandas.DataFrame({**obs, "n_cells": found.cells}, index=index),
        var=pandas.DataFrame(index=pandas.Index(summer.genes.to_pylist(), dtype=object)),
        layers={**layers, "measured": found.measured.astype(np.promote_types(found.measured.dtype, np.int32))},
    )


def _from_sums(found: GroupSums, functions: tuple[str, ...]) -> dict[str, Array]:
    layers = {"sum": found.sums} if "sum" in functions else {}
    if "mean" in functions:
        with np.errstate(invalid="ignore"):
            layers["mean"] = np.divide(found.sums, found.measured, out=None if layers else found.sums)
    return layers


def _from_moments(found: GroupSums, functions: tuple[str, ...]) -> dict[str, Array]:
    shape = found.measured.shape
    layers = {name: np.empty(shape, np.int64 if name == "count_nonzero" else np.float64) for name in functions}
    for group in range(len(found.cells)):
        stored = found.moments(group)
        mean, variance = found.over_measured(group).mean_and_variance()
        total = stored.n * stored.mean
        total = np.where(np.isclose(total, total.round(), _ROUNDING, 0), total.round(), total)  # Counts stay whole.
        values = {"sum": total, "mean": mean, "var": variance, "count_nonzero": stored.n}
        for name, layer in layers.items():
            layer[group] = values[name]
    return layers
