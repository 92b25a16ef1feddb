"""An audit's verdict: what in its numbers would harm training, and what to do about it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cellfeed._cli.audit.columns import is_cell_type, is_origin
from cellfeed._cli.audit.measure import Trial
from cellfeed._options import Grouped, Sequential, Shuffle
from cellfeed_proto.errors import some

_SHARE_TOLERANCE = 0.25  # Of a part's share or of the rest, whichever is smaller.
_LEAST_MIXING = 0.9  # Of a true shuffle's entropy.
_NOISE_BITS = 0.1  # A column that is nearly all one label has a ratio that swings by chance.
LEAST_COVERAGE = 0.8


@dataclass(frozen=True)
class Finding:
    """`about` names the columns, parts or sources, the worst first."""

    kind: str
    about: list[str]
    message: str
    remedy: str


def findings_of(found: dict[str, Any], trial: Trial) -> list[Finding]:
    return [*_leaks(found, trial), *_uneven_split(found, trial), *_poor_mixing(found, trial), *_low_coverage(found)]


def _leaks(found: dict[str, Any], trial: Trial) -> Iterator[Finding]:
    for column, count in found["split_labels"].items():
        if count["shared"] and count["labels"] > 1 and _belongs_on_one_side(column, trial):
            remedy = f"Split by it: --split-by {shlex.quote(column)} here, and Split(..., by={column!r}) in training."
            if not is_origin(column):
                remedy += " If it is meant to be on both sides, leave it out of --label."
            message = (
                f"{count['shared']:,} of the {count['labels']:,} labels of {column} are on both sides of the split"
            )
            yield Finding("label_on_both_sides", [column], f"{message}, so held-out scores may flatter.", remedy)


def _belongs_on_one_side(column: str, trial: Trial) -> bool:
    if column in trial.split_by:  # Split by study and donor, two studies may each have a donor 1.
        return False
    return is_origin(column) or (column in trial.columns and not is_cell_type(column))


def _uneven_split(found: dict[str, Any], trial: Trial) -> Iterator[Finding]:
    far = {name: share for name, share in found["split_shares"].items() if _is_far(**share)}
    if far:
        sizes = (f"{name} has {x['got']:.1%} of the cells, not {x['asked']:.1%}" for name, x in far.items())
        remedy = "Try another --split-seed, and give it to Split(..., seed=) in training"
        if trial.split_by:
            remedy += """, or list the groups: --split '{"val": ["A", "B"], "train": "rest"}'"""
        yield Finding("split_share", [*far], f"The split is uneven: {'; '.join(sizes)}.", f"{remedy}.")


def _is_far(asked: float | None, got: float) -> bool:
    return asked is not None and abs(got - asked) > _SHARE_TOLERANCE * min(asked, 1 - asked)


def _poor_mixing(found: dict[str, Any], trial: Trial) -> Iterator[Finding]:
    if isinstance(trial.order, Grouped):  # Its sets are meant to be alike.
        return
    labels = found["labels"]
    ratios = {name: x["entropy"] / _best(x) for name, x in labels.items() if _is_poor(x["entropy"], _best(x))}
    if poor := sorted(ratios, key=ratios.__getitem__):
        message = f"Batches are poorly mixed in {some(poor, 3)}: down to {ratios[poor[0]]:.0%} of a shuffle's entropy."
        yield Finding("poor_mixing", poor, message, _mixing_remedy(labels[poor[0]], trial))


def _best(mixing: dict[str, Any]) -> float:
    return mixing.get("reshuffled_entropy", mixing["true_shuffle_entropy"])


def _is_poor(entropy: float, best: float) -> bool:
    return entropy < min(_LEAST_MIXING * best, best - _NOISE_BITS)


def _mixing_remedy(worst: dict[str, Any], trial: Trial) -> str:
    if isinstance(trial.order, Sequential):
        return "Train with --order shuffle; the stored order suits only inference."
    if not isinstance(trial.order, Shuffle):
        return "Leave out --no-replace, so that each cell is drawn on its own."
    if trial.order.bucket_by and not _is_poor(worst["entropy_without_buckets"], _best(worst)):
        return "The buckets cause it: raise --bucket-size, or leave out --bucket-by."
    return "Lower --block-size or raise --window, and give the same to Shuffle(...) in training."


def _low_coverage(found: dict[str, Any]) -> Iterator[Finding]:
    coverage = found["gene_coverage"]
    if low := sorted((name for name in coverage if coverage[name] < LEAST_COVERAGE), key=coverage.get):
        yield Finding(
            "low_coverage",
            low,
            f"Under {LEAST_COVERAGE:.0%} of the genes are measured in {some(low, 3)}: down to {coverage[low[0]]:.1%}. "
            "The others arrive as zeros.",
            "If genes are named differently, set gene_key (`cellfeed inspect` suggests one). Otherwise train on "
            "fewer genes with genes=, mask the loss with `measured`, or leave the source out with --where.",
        )
