"""Gene statistics, pseudobulk and variable genes, from sums that the servers take."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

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
from cellfeed_proto.errors import Error, need, one_line, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.moments import Moments
from cellfeed_proto.native import Array
from cellfeed_proto.scales import COUNTS, LINEAR, LOGS, unfit_values
from cellfeed_proto.v1 import feed_pb2 as pb

Columns = dict[str, Array]
_BINS = 20
_LEAST_MEAN = 1e-12
_FEWEST_IN_SPAN = 4  # A local parabola needs more genes than its three terms.
_CEILINGS_A_PASS = 1 << 24  # They travel in one message.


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
        about = {"query": self._query, "digests": self.prepared.digests, "paging": self.prepared.paging}
        reached = dict[int, tuple[int, int]]()
        lock = threading.Lock()

        def ask(endpoint: Endpoint, part: pb.StreamRequest.Part, stop: threading.Event) -> _Arriving:
            request = pb.SumRequest(**about, part=part, moments=moments, **steps)  # type: ignore[arg-type]
            pieces = _Arriving(len(self.genes), moments)
            for reply in calls.replies(self._connection, endpoint, "Sum", request, pb.FetchResponse):
                if stop.is_set():
                    break
                if data := reply.table:
                    pieces.add(frames.read_table(data))
                with lock:
                    heed(reply, self._told)
                    reached[part.index] = reply.progress.done, reply.progress.total
                    advance(*map(sum, zip(*reached.values(), strict=True)))
            return pieces

        with progress(title) as advance:
            parts = ask_in_parts(self._connection, not self.prepared.paging, ask)
        return reduce(_merged, (parts.pop(0).whole() for _ in range(len(parts))))


def _merged(total: GroupSums, part: GroupSums) -> GroupSums:
    total.cells += part.cells
    total.measured = np.add(total.measured, part.measured, dtype=np.min_scalar_type(total.cells.max()))
    if total.sums.ndim == 2:
        total.sums += part.sums
    else:
        for group in range(len(total.sums)):
            total.sums[group] = total.moments(group).merged(part.moments(group))
    return total


def gene_stats(summer: Summer, measured_only: bool) -> pa.Table:
    summer.judge()
    found = summer.sum("gene statistics", ignore_presence=not measured_only)
    stored = found.moments(0)
    mean, variance = (
        found.over_measured(0) if measured_only else stored.with_zeros(found.cells[0])
    ).mean_and_variance()
    measured = found.measured[0].astype(np.int64)
    columns = {"mean": mean, "variance": variance, "detected": stored.n.astype(np.int64), "measured": measured}
    return pa.table({"gene": summer.genes, **columns})


def check_aggregate(by: Any, preprocess: Any) -> tuple[tuple[str, ...], Pipeline]:
    columns = check.texts("by", by)
    pipeline = Pipeline(preprocess, has_matrix=True)
    if not columns or len(set(columns)) < len(columns) or "n_cells" in columns:
        raise Error("by needs at least one obs column, each named once, and none named 'n_cells'")
    if others := [type(step).__name__ for step in pipeline.steps if not isinstance(step, Normalize | Log1p)]:
        raise Error(f"{others[0]} has no mean; aggregate takes only Normalize() and Log1p()")
    return columns, pipeline


def aggregate(summer: Summer, pipeline: Pipeline) -> Any:
    anndata, pandas = (need(module, "server", "aggregate") for module in ("anndata", "pandas"))
    summer.judge(pipeline.findings(summer.prepared.scales))
    target_sum = pipeline.recipe.target_sum or 0
    steps = {"target_sum": target_sum, "total_of_genes": pipeline.recipe.total_of_genes, "log1p": pipeline.recipe.log}
    found = summer.sum("pseudobulk", moments=False, **steps)
    with np.errstate(invalid="ignore"):
        found.sums /= found.measured
    labels = {name: column.to_pylist() for name, column in found.labels.items()}
    names = pandas.Index(["_".join(map(str, group)) for group in zip(*labels.values(), strict=True)], dtype=object)
    obs = {name: pandas.Categorical(values) for name, values in labels.items()}
    return anndata.AnnData(
        found.sums,
        obs=pandas.DataFrame({**obs, "n_cells": found.cells}, index=anndata.utils.make_index_unique(names)),
        var=pandas.DataFrame(index=pandas.Index(summer.genes.to_pylist(), dtype=object)),
    )


def variable_genes(flavor: str, n_top_genes: int, span: float) -> Callable[[Summer], pa.Table]:
    """Seurat's two methods, with scanpy's conventions. The arguments are checked before the server does any work.

    Each batch gives a score for each gene, which is NaN where the batch's sources did not measure it.
    """
    n_top = check.whole("n_top_genes", n_top_genes, 1)
    if not 0 < check.number("span", span) <= 1:
        raise Error(f"span={span} is wrong; give the share of genes in each local fit, above 0 and at most 1")
    is_v3 = check.choice("flavor", flavor, ("seurat_v3", "seurat")) == "seurat_v3"
    loess = need("skmisc.loess", "loess", "flavor='seurat_v3'").loess if is_v3 else None

    def choose(summer: Summer) -> pa.Table:
        fit = (COUNTS,) if is_v3 else (*LINEAR, LOGS)
        summer.judge(unfit_values(summer.prepared.scales, f"flavor={flavor!r}", fit))
        columns = _seurat_v3(summer, n_top, span, loess) if is_v3 else _seurat(summer, n_top)
        return pa.table({"gene": summer.genes, **columns})

    return choose


def _seurat_v3(summer: Summer, n_top: int, span: float, loess: Any) -> Columns:
    found = summer.sum("variable genes, pass 1 of 2")
    batches = [found.over_measured(number) for number in range(len(found.cells))]
    expected = np.array([_trend(batch, span, loess, _name(found, number)) for number, batch in enumerate(batches)])
    if unfitted := [_name(found, number) for number in np.flatnonzero(np.isnan(expected).all(1)).tolist()]:
        fault = f"too few genes vary in {some(unfitted, 3)} to fit a trend"
        if len(unfitted) == len(batches):
            raise Error(f"{fault}; select more cells, or raise span")
        advice = Finding(
            "small_batches", f"{fault}, so those cells have no say", "choose a batch_key with larger batches"
        )
        check.judge([advice], summer.prepared.allowed)
    scores = _clipped_variances(summer, batches, expected) / expected
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    among_top = (ranks < n_top) & ~np.isnan(scores)
    rank = np.ma.median(np.ma.array(ranks.astype(float), mask=~among_top), 0).filled(np.nan)
    n_batches = among_top.sum(0)
    means, variances = reduce(Moments.merged, batches).mean_and_variance()
    return {
        "highly_variable": _first(n_top, np.lexsort((-n_batches, rank)), n_batches > 0),
        "highly_variable_rank": rank,
        "means": means,
        "variances": variances,
        "variances_norm": _mean_of_known(scores),
        **({"highly_variable_nbatches": n_batches} if found.labels else {}),
    }


def _trend(batch: Moments, span: float, loess: Any, name: str) -> Array:
    """The variance that each gene's mean leads one to expect. All are NaN if too few genes vary."""
    mean, variance = batch.mean_and_variance()
    # The fit's cells are cut between distinct means, so rounding must not part genes that have the same total count.
    total = np.rint(mean * batch.n)
    mean = np.where(np.isclose(total, mean * batch.n, 1e-11, 0), total / np.maximum(batch.n, 1), mean)
    varies = (variance > 0) & (mean > 0) & np.isfinite(variance)
    if span * varies.sum() < _FEWEST_IN_SPAN:
        return np.full(len(mean), np.nan)
    model = loess(np.log10(mean[varies]), np.log10(variance[varies]), span=span, degree=2)
    try:
        model.fit()
    except ValueError as error:
        raise Error(
            f"no trend of variance on mean fits {name} ({one_line(error)}); raise span, or use more cells"
        ) from None
    expected = np.where(np.isnan(variance), np.nan, 1.0)
    expected[varies] = 10**model.outputs.fitted_values
    return expected


def _clipped_variances(summer: Summer, batches: list[Moments], expected: Array) -> Array:
    """About the unclipped mean, with no value more than sqrt(n) expected deviations above it."""
    variances = np.empty_like(expected)
    step = max(_CEILINGS_A_PASS // expected.shape[1], 1)
    for first in range(0, len(batches), step):
        own = batches[first : first + step]
        ceilings = np.array([batch.mean + np.sqrt(batch.n * expected[first + i]) for i, batch in enumerate(own)])
        data = np.where(np.isnan(ceilings), np.inf, ceilings).astype("<f8").tobytes()
        found = summer.sum("variable genes, pass 2 of 2", ceilings=data, first_group=first)
        for i, batch in enumerate(own):
            clipped = found.moments(i).with_zeros(batch.n)
            squares = clipped.scatter + batch.n * (clipped.mean - batch.mean) ** 2
            variances[first + i] = squares / np.maximum(batch.n - 1, 1)
    return variances


def _seurat(summer: Summer, n_top: int) -> Columns:
    """Seurat takes moments of normalised values without the log, so counts are normalised, and logs are undone."""
    bases = [scale.base for scale in summer.prepared.scales if scale.kind == LOGS]
    steps: dict[str, Any] = {"log_base": max(bases) or np.e} if bases else {"target_sum": Normalize.target_sum}
    found = summer.sum("variable genes", **steps)
    batches = (found.over_measured(number) for number in range(len(found.cells)))
    means, dispersions, scores, top = np.stack([_dispersions(b, n_top, bool(found.labels)) for b in batches], axis=1)
    n_batches = top.sum(0).astype(np.int64)
    score = _mean_of_known(scores)
    columns = {"means": _mean_of_known(means), "dispersions": _mean_of_known(dispersions), "dispersions_norm": score}
    if not found.labels:
        return {"highly_variable": n_batches > 0, **columns}
    return {
        "highly_variable": _first(n_top, np.lexsort((-score, -n_batches)), ~np.isnan(score)),
        **columns,
        "highly_variable_nbatches": n_batches,
        "highly_variable_intersection": n_batches == len(top),
    }


def _dispersions(batch: Moments, n_top: int, expressed_only: bool) -> Array:
    """Four rows: the log mean, the log dispersion, its z-score among genes of like mean, and 1 for the top genes."""
    mean, variance = batch.mean_and_variance()
    result = np.zeros((4, len(mean)))
    result[:3, ~np.isfinite(variance)] = np.nan
    used = np.isfinite(variance) & ((mean > 0) | (not expressed_only))
    if used.any():
        mean = np.where(mean == 0, _LEAST_MEAN, mean)[used]
        variance = variance[used]
        dispersion = np.log(np.where(variance == 0, np.nan, variance) / mean)
        score = _standardised_in_bins(dispersion, np.log1p(mean))
        least = np.sort(score[~np.isnan(score)])[-n_top:].min(initial=np.inf)
        result[:, used] = np.log1p(mean), dispersion, score, score >= least
    return result


def _standardised_in_bins(values: Array, by: Array) -> Array:
    """A value that is alone in its bin scores 1."""
    bins = np.linspace(by.min(), by.max(), _BINS + 1)[1:-1].searchsorted(by)
    scores = np.full(len(values), np.nan)
    for number in range(_BINS):
        own = (bins == number) & ~np.isnan(values)
        with np.errstate(invalid="ignore", divide="ignore"):
            scores[own] = (values[own] - values[own].mean()) / values[own].std(ddof=1) if own.sum() > 1 else 1
    return scores


def _name(found: GroupSums, batch: int) -> str:
    return "".join(f"{name} {labels[batch].as_py()}" for name, labels in found.labels.items()) or "the selected cells"


def _mean_of_known(values: Array) -> Array:
    """Over the batches."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 0) / (~np.isnan(values)).sum(0)


def _first(count: int, order: Array, eligible: Array) -> Array:
    chosen = np.zeros(len(order), np.bool_)
    chosen[order[eligible[order]][:count]] = True
    return chosen
