"""Gene statistics and pseudobulk."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cellfeed import _checks as check
from cellfeed._preprocess.scale import Log1p
from cellfeed._summaries.sums import Summer
from cellfeed_proto.errors import Error, need

if TYPE_CHECKING:
    from cellfeed._batch.pipeline import Pipeline


def gene_stats(summer: Summer, measured_only: bool) -> pa.Table:
    summer.judge()
    found = summer.sum("gene statistics", ignore_presence=not measured_only)
    stored = found.moments(0)
    mean, variance = (
        found.over_measured(0) if measured_only else stored.with_zeros(found.cells[0])
    ).mean_and_variance()
    columns = {"mean": mean, "variance": variance, "detected": stored.n.astype(np.int64), "measured": found.measured[0]}
    return pa.table({"gene": summer.genes, **columns})


def check_aggregate(by: Any, preprocess: Any) -> tuple[tuple[str, ...], "Pipeline"]:
    from cellfeed._batch.pipeline import Pipeline  # It brings in the kernels.

    columns, pipeline = check.texts("by", by), Pipeline(preprocess, has_matrix=True)
    if not columns or len(set(columns)) < len(columns) or "n_cells" in columns:
        raise Error("by needs at least one obs column, each named once, and none named 'n_cells'")
    if (step := pipeline.encoder or pipeline.thin) is not None:
        raise Error(f"{type(step).__name__} has no mean; aggregate takes only Normalize() and Log1p()")
    return columns, pipeline


def aggregate(summer: Summer, pipeline: "Pipeline") -> Any:
    anndata, pandas = (need(module, "server", "aggregate") for module in ("anndata", "pandas"))
    summer.judge(pipeline.findings(summer.prepared.scales))
    target_sum = 0 if pipeline.normalize is None else pipeline.normalize.target_sum
    found = summer.sum("pseudobulk", moments=False, target_sum=target_sum, log1p=Log1p() in pipeline.steps)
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
