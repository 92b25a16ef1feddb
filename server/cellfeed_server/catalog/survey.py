"""Rows and names sampled from a source: for its fingerprint, for estimates of size, and to tell counts from logs."""

from typing import NamedTuple

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.scales import COUNTS, FRACTIONS, LOGS, NORMALISED, SIGNED, UNKNOWN
from cellfeed_server.arrow import text_digest
from cellfeed_server.sources.base import Layer, Matrix, Source
from cellfeed_server.store import packing

_SAMPLE_RUN = 4
FEWEST_RUNS, MOST_RUNS = 2, 8
_WHOLE_SHARE = 0.5  # Of the values above 1, for counts of which some were shared out.
_FEWEST_CELLS = 4
_EQUAL_SUMS = 1e-3  # Their range over their mean.
LARGEST_LOG = 20  # Even log2 of a million stays below it.
_BASES = (np.e, 2.0, 10.0)
_LARGEST_MULTIPLE, _TOLERANCE, _FEWEST_MULTIPLES = 12, 0.03, 8


class Judgement(NamedTuple):
    kind: str | None  # One of `scales`; None if it would take whole cells to tell.
    base: float = 0.0  # Of logs, if that is known.
    total: float = 0.0  # What each cell was normalised to, if that is a power of ten.


class Sample(NamedTuple):
    digest: str
    row_bytes: float
    row_entries: float
    counts: bool | None  # None if every sampled value is zero.
    most: float = 0.0
    scale: str | None = UNKNOWN  # This and the next two are a `Judgement`.
    base: float = 0.0
    total: float = 0.0


class Survey(NamedTuple):
    names_digest: str
    ends_digest: str  # Of the first and last names, which are sampled in a dataset of any size.
    samples: dict[str, Sample]  # By layer.


def sampled_runs(n_sources: int) -> int:
    """Fewer samples from each of many sources keep the start short. Fingerprints rest on this rule."""
    return min(max(32 // max(n_sources, 1), FEWEST_RUNS), MOST_RUNS)


def _sample_starts(n: int, runs: int) -> Array:
    return np.unique(np.linspace(0, max(n - _SAMPLE_RUN, 0), runs).astype(np.int64)) if n else np.empty(0, np.int64)


def sample_rows(n: int, runs: int) -> Array:
    return np.unique(_sample_starts(n, runs)[:, None] + np.arange(min(_SAMPLE_RUN, n)))


def take_survey(source: Source, layers: dict[str, Layer], runs: int) -> Survey:
    """Samples for the fingerprint and for size estimates. What is hashed does not depend on how it is stored."""
    n = source.obs.length
    starts, rows = _sample_starts(n, runs), sample_rows(n, runs)
    names = [text_digest(source.obs.read(None, start, min(start + _SAMPLE_RUN, n)).array) for start in starts.tolist()]
    ends = digest(*names[:1], *names[-1:])
    if n and not layers:
        # Without a matrix, the columns are the data.
        names += [text_digest(source.obs.read(name, n // 2, min(n // 2 + 64, n)).array) for name in source.obs.columns]
        names += [digest(array.take(rows)) for array in source.obsm.values()]
    samples = {matrix: sample_matrix(matrix, rows) for matrix in {layer.matrix for layer in layers.values()}}
    return Survey(
        digest(*names, *source.reading), ends, {name: samples[layer.matrix] for name, layer in layers.items()}
    )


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


def judge_values(values: Array) -> str | None:
    """What finite values show in any order, or None if that takes whole cells."""
    if not len(values):
        return UNKNOWN
    if values.min() < 0:
        return SIGNED
    # The log2 of one plus a count of one is whole too.
    is_whole = values == np.floor(values)
    larger = values > 1
    return COUNTS if is_whole.all() or (larger.any() and is_whole[larger].mean() >= _WHOLE_SHARE) else None


def judge_rows(cells: list[Array]) -> Judgement:
    """By some cells' non-zero values.

    Fractions alone prove nothing, since correcting for ambient RNA or sharing out reads leaves them in counts.
    """
    cells = [cell[np.isfinite(cell)].astype(np.float64) for cell in cells]
    cells = [cell for cell in cells if len(cell)]
    if (kind := judge_values(np.concatenate([np.empty(0), *cells]))) is not None:
        return Judgement(kind)
    if _have_one_sum(cells):
        return Judgement(NORMALISED, total=_round_total(cells))
    if max(cell.max() for cell in cells) < LARGEST_LOG:
        undone = {base: [base**cell - 1 for cell in cells] for base in _BASES}
        for base, linear in undone.items():
            if _are_multiples(linear) or _have_one_sum(linear):
                return Judgement(LOGS, base, _round_total(linear))
        # Logs of corrected counts, less a few genes.
        if any(_are_more_alike(_sums(linear), _sums(cells)) for linear in undone.values()):
            return Judgement(LOGS)
    # Normalised, and then cut to some genes.
    depths = _sums(cells) / [cell.min() for cell in cells]
    return Judgement(NORMALISED if _are_multiples(cells) and _are_more_alike(_sums(cells), depths) else FRACTIONS)


def _round_total(cells: list[Array]) -> float:
    """Other totals are each file's median depth, and differ a little by nature."""
    power = 10.0 ** round(np.log10(_sums(cells).mean()))
    return power if np.allclose(_sums(cells), power, rtol=0.01) else 0.0


def _sums(cells: list[Array]) -> Array:
    return np.array([cell.sum() for cell in cells])


def _spread(sums: Array) -> float:
    return float(np.ptp(sums) / sums.mean())


def _have_one_sum(cells: list[Array]) -> bool:
    """Equal cells have equal sums on any scale."""
    distinct = {cell.tobytes() for cell in cells}
    return len(distinct) >= _FEWEST_CELLS and _spread(_sums(cells)) < _EQUAL_SUMS


def _are_more_alike(sums: Array, others: Array) -> bool:
    return len(sums) >= 2 * _FEWEST_CELLS and _spread(sums) < _spread(others) / 4


def _are_multiples(cells: list[Array]) -> bool:
    """Whether each cell's values are whole multiples of its least, as counts stay when a cell is scaled."""
    ratios = np.concatenate([np.unique(cell) / cell.min() for cell in cells])
    ratios = ratios[(ratios > 1 + _TOLERANCE) & (ratios < _LARGEST_MULTIPLE)]
    fitting = int(np.count_nonzero(abs(ratios - np.rint(ratios)) < _TOLERANCE))
    return fitting >= max(_FEWEST_MULTIPLES, 0.8 * len(ratios))
