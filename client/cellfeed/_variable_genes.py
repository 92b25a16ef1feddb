"""Variable genes, from the sums of `_summaries`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed import _checks as check
from cellfeed._steps.scale import Normalize
from cellfeed._summaries import GroupSums, Summer
from cellfeed_proto.errors import Error, need, one_line, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.moments import Moments
from cellfeed_proto.native import Array
from cellfeed_proto.scales import COUNTS, LINEAR, LOGS, unfit_values

Columns = dict[str, Array]
_BINS = 20
_LEAST_MEAN = 1e-12
_FEWEST_IN_SPAN = 4  # A local parabola needs more genes than its three terms.
_CEILINGS_A_PASS = 1 << 24  # They travel in one message.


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
