"""Rows and names sampled from a source, for its fingerprint and for estimates of size."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.scales import UNKNOWN
from cellfeed_server.arrow import text_digest
from cellfeed_server.dataset.scale import Judgement, judge_rows, judge_values
from cellfeed_server.sources.base import Layer, Matrix, Source
from cellfeed_server.store import packing

_SAMPLE_RUN = 4
FEWEST_RUNS, MOST_RUNS = 2, 8


class Sample(NamedTuple):
    digest: str
    row_bytes: float
    row_entries: float
    counts: bool | None  # None if every sampled value is zero.
    most: float = 0.0
    scale: str | None = UNKNOWN  # This and the next two are a `Judgement`.
    base: float = 0.0
    total: float = 0.0


def sampled_runs(n_sources: int) -> int:
    """Fewer samples from each of many sources keep start-up short."""
    return min(max(32 // max(n_sources, 1), FEWEST_RUNS), MOST_RUNS)


def _sample_starts(n: int, runs: int) -> Array:
    return np.unique(np.linspace(0, max(n - _SAMPLE_RUN, 0), runs).astype(np.int64)) if n else np.empty(0, np.int64)


def sample_rows(n: int, runs: int) -> Array:
    return np.unique(_sample_starts(n, runs)[:, None] + np.arange(min(_SAMPLE_RUN, n)))


def take_survey(source: Source, layers: dict[str, Layer], runs: int) -> dict[str, Any]:
    """Samples for the fingerprint and for size estimates. What is hashed does not depend on how it is stored."""
    n = source.obs.length
    starts, rows = _sample_starts(n, runs), sample_rows(n, runs)
    names = [text_digest(source.obs.read(None, start, min(start + _SAMPLE_RUN, n)).array) for start in starts.tolist()]
    if n and not layers:
        # Without a matrix, the columns are the data.
        names += [text_digest(source.obs.read(name, n // 2, min(n // 2 + 64, n)).array) for name in source.obs.columns]
        names += [digest(array.take(rows)) for array in source.obsm.values()]
    samples = {matrix: sample_matrix(matrix, rows) for matrix in {layer.matrix for layer in layers.values()}}
    return {
        "names": digest(*names, *source.reading),
        "layers": {name: samples[layer.matrix][:4] for name, layer in layers.items()},
        "scales": {name: samples[layer.matrix][4:] for name, layer in layers.items()},
    }


def sample_matrix(matrix: Matrix, rows: Array) -> Sample:
    if not len(rows) or not matrix.shape[1]:
        return Sample("", 0.0, 0.0, None)
    block, width = matrix.sample(rows), matrix.shape[1]
    records = packing.pack(block, width, None, width, matrix.dtype)
    indptr, columns, values = packing.unpack(records, width, matrix.dtype)
    sampled = len(block.data) / len(rows) / matrix.sampled_share
    entries = sampled if matrix.stored is None else matrix.stored / matrix.shape[0]
    # A sample of loose entries says nothing of how rows will pack, but their values do.
    counts = bool(((values > 0) & (values == np.floor(values))).all()) if len(values) else None
    if len(indptr) - 1 != len(rows) or not len(values):
        row_bytes = entries * (1.7 if counts else 1.2 + values.itemsize)
    elif matrix.storage.startswith("dense"):
        row_bytes = records.offsets[-1] / len(rows)
    else:
        row_bytes = entries * records.offsets[-1] / len(block.data)
    mark, finite = digest(indptr, columns, values.astype(np.float64)), values[np.isfinite(values)]
    judged = Judgement(judge_values(finite))
    if judged.kind is None and not matrix.whole_pass:
        judged = judge_rows(np.split(values, indptr[1:-1]))
    return Sample(mark, float(row_bytes), float(entries), counts, float(finite.max(initial=0)), *judged)
