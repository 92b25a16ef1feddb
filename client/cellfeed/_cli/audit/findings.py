"""An audit's verdict: what a trainer would be told, and what in the audit's numbers would harm training."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from cellfeed._cli.audit.columns import is_cell_type, is_origin
from cellfeed._cli.audit.measure import Trial
from cellfeed._options import Grouped, Sequential, Shuffle
from cellfeed_proto.errors import some
from cellfeed_proto.findings import Finding, Subject

_SHARE_TOLERANCE = 0.25  # Of a part's share or of the rest, whichever is smaller.
_LEAST_MIXING = 0.9  # Of a true shuffle's entropy.
_NOISE_BITS = 0.1  # A column that is nearly all one label has a ratio that swings by chance.
LEAST_COVERAGE = 0.8

Entry = dict[str, Any]  # A finding, as `--json` prints it.


def verdict(told: list[Finding], allowed: Collection[str], found: dict[str, Any], trial: Trial) -> list[Entry]:
    """`told` is what a trainer would be told, and `found` the audit's numbers."""
    entries = [_entry(finding) for finding in told]
    entries += [*_leaks(found, trial), *_uneven_split(found), *_poor_mixing(found, trial), *_low_coverage(found)]
    return [entry for entry in entries if entry["kind"] not in allowed]


def _entry(finding: Finding, about: Sequence[str] = ()) -> Entry:
    """`about` names the columns, parts or sources, the worst first."""
    named = [finding.subject.name] if finding.subject and finding.subject.name else []
    return {
        "kind": finding.code,
        "severity": finding.severity,
        "about": list(about or finding.sources or named),
        "message": finding.situation,
        "remedy": finding.remedy,
    }


def _leaks(found: dict[str, Any], trial: Trial) -> Iterator[Entry]:
    for column, count in found["split_labels"].items():
        if count["shared"] and count["labels"] > 1 and _belongs_on_one_side(column, trial):
            cause = f"{count['shared']:,} of the {count['labels']:,} labels of {column} are on both sides of the split"
            remedy = f"split by it: --split-by {shlex.quote(column)} here, and Split(..., by={column!r}) in training"
            if not is_origin(column):
                remedy += ". If it is meant to be on both sides, leave it out of --label"
            cause += ", so held-out scores may flatter"
            yield _entry(Finding("label_on_both_sides", cause, remedy, Subject("column", column)))


def _belongs_on_one_side(column: str, trial: Trial) -> bool:
    if column in trial.split_by:  # Split by study and donor, two studies may each have a donor 1.
        return False
    return is_origin(column) or (column in trial.columns and not is_cell_type(column))


def _uneven_split(found: dict[str, Any]) -> Iterator[Entry]:
    far = {name: share for name, share in found["split_shares"].items() if _is_far(**share)}
    if far:
        sizes = (f"{name} has {x['got']:.1%} of the cells, not {x['asked']:.1%}" for name, x in far.items())
        remedy = (
            "try another --split-seed, and give it to Split(..., seed=) in training, "
            """or list the groups: --split '{"val": ["A", "B"], "train": "rest"}'"""
        )
        yield _entry(Finding("split_share", f"the split is uneven: {'; '.join(sizes)}", remedy), [*far])


def _is_far(asked: float | None, got: float) -> bool:
    return asked is not None and abs(got - asked) > _SHARE_TOLERANCE * min(asked, 1 - asked)


def _poor_mixing(found: dict[str, Any], trial: Trial) -> Iterator[Entry]:
    if isinstance(trial.order, Grouped):  # Its sets are meant to be alike.
        return
    labels = found["labels"]
    ratios = {name: x["entropy"] / _best(x) for name, x in labels.items() if _is_poor(x["entropy"], _best(x))}
    if poor := sorted(ratios, key=ratios.__getitem__):
        cause = f"batches are poorly mixed in {some(poor, 3)}: down to {ratios[poor[0]]:.0%} of a shuffle's entropy"
        yield _entry(Finding("poor_mixing", cause, _mixing_remedy(labels[poor[0]], trial)), poor)


def _best(mixing: dict[str, Any]) -> float:
    return mixing.get("reshuffled_entropy", mixing["true_shuffle_entropy"])


def _is_poor(entropy: float, best: float) -> bool:
    return entropy < min(_LEAST_MIXING * best, best - _NOISE_BITS)


def _mixing_remedy(worst: dict[str, Any], trial: Trial) -> str:
    if isinstance(trial.order, Sequential):
        return "train with --order shuffle; the stored order suits only inference"
    if not isinstance(trial.order, Shuffle):
        return "leave out --no-replace, so that each cell is drawn on its own"
    if trial.order.bucket_by and not _is_poor(worst["entropy_without_buckets"], _best(worst)):
        return "the buckets cause it: raise --bucket-size, or leave out --bucket-by"
    return "lower --block-size or raise --window, and give the same to Shuffle(...) in training"


def _low_coverage(found: dict[str, Any]) -> Iterator[Entry]:
    coverage = found["gene_coverage"]
    if low := sorted((name for name in coverage if coverage[name] < LEAST_COVERAGE), key=coverage.get):
        cause = f"under {LEAST_COVERAGE:.0%} of the genes are measured, down to {coverage[low[0]]:.1%}"
        remedy = "train on fewer genes with genes=, mask the loss with `measured`, or leave the source out with --where"
        yield _entry(Finding("low_coverage", f"{cause}, and the others arrive as zeros", remedy, sources=tuple(low)))
