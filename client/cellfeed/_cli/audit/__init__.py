"""`cellfeed audit`: a dry run of a stream from obs alone, and a verdict on it, as text or JSON."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import click

from cellfeed._cli import report
from cellfeed._cli.audit.measure import LEAST_COVERAGE, DryRun, Trial, is_cell_type, is_origin
from cellfeed._cli.audit.plot import save_plot
from cellfeed._cli.options import allowing, ordered, remote, selecting
from cellfeed._connection import Connection
from cellfeed._options import Grouped, Sequential, Shuffle
from cellfeed_proto.errors import need, some
from cellfeed_proto.findings import Finding, Subject

_SHARE_TOLERANCE = 0.25  # Of a part's share or of the rest, whichever is smaller.
_LEAST_MIXING = 0.9  # Of a true shuffle's entropy.
_NOISE_BITS = 0.1  # A column that is nearly all one label has a ratio that swings by chance.
Entry = dict[str, Any]  # A finding, as `--json` prints it.
_MOST_SHARES = 12
_MOST_SOURCES = 20


@remote
@selecting
@ordered
@allowing
@click.option(
    "--label",
    "columns",
    multiple=True,
    metavar="COLUMN",
    help="A column to audit, and to keep on one side of a split. [default: all with labels]",
)
@click.option("--batch-size", default=512, show_default=True)
@click.option("--world-size", default=1, show_default=True)
@click.option("--drop-last", is_flag=True)
@click.option("--seed", default=0, help="Of the order.")
@click.option("--genes", metavar="FILE", help="Gene names, in a column or a row, whose coverage to check.")
@click.option(
    "--max-length", type=click.IntRange(1), help="The most tokens a cell. Shows the padding, as --bucket-by does."
)
@click.option("--cells", "most", type=click.IntRange(1), default=1_000_000, show_default=True, help="The most to draw.")
@click.option("--plot", metavar="FILE", help="Draw the report as a PNG, SVG or PDF.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if there is a finding.")
def audit(connection: Connection, as_json: bool, plot: str | None, strict: bool, **options: Any) -> None:
    """List what a trainer would be refused for, and check mixing, class shares, splits and gene coverage."""
    figures = need("matplotlib.figure", "plot", "--plot") if plot else None
    trial = Trial(**options)
    run = DryRun(connection, trial)
    found = run.numbers()
    found["findings"] = verdict(run.told, run.allowed, found, trial)
    if figures is not None and plot:
        save_plot(figures.Figure(layout="constrained"), found, trial, plot)
    (report.show_json if as_json else show_audit)(found)
    if strict and found["findings"]:
        click.get_current_context().exit(1)


def verdict(told: list[Finding], allowed: Collection[str], found: dict[str, Any], trial: Trial) -> list[Entry]:
    """`told` is what a trainer would be told, and `found` the audit's numbers."""
    entries = [_entry(finding) for finding in told]
    entries += [*_leaks(found, trial), *_one_sided(found, trial), *_uneven_split(found)]
    entries += [*_poor_mixing(found, trial), *_low_coverage(found)]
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


def _one_sided(found: dict[str, Any], trial: Trial) -> Iterator[Entry]:
    for column, parts in found["absent_labels"].items():
        lacking = [f"{part} has no cell of {some(labels, 3)}" for part, labels in parts.items() if labels]
        is_target = is_cell_type(column) or (column in trial.columns and found["split_labels"][column]["shared"])
        if lacking and is_target and column not in trial.split_by and not is_origin(column):
            cause = f"of the labels of {column}, {'; '.join(lacking)}, so held-out scores say nothing of those"
            remedy = "try another --split-seed, list the groups, or leave those labels out with --where"
            yield _entry(Finding("label_on_one_side", cause, remedy, Subject("column", column)))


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


def show_audit(found: dict[str, Any]) -> None:
    """The findings come last, where they stay in view."""
    report.show(f"order: {found['order']}")
    _show_table(("cells", ""), [(name.replace("_", " "), count) for name, count in found["cells"].items()])
    _show_mixing(found["labels"])
    _show_table(("padding", ""), [(name, f"{share:.1%}") for name, share in found["padding"].items()])
    for column, entry in found["labels"].items():
        _show_shares(column, entry["shares"])
    _show_split(found)
    coverage = sorted(found["gene_coverage"].items(), key=lambda item: item[1])
    _show_table(("source (least covered first)", "genes"), [(name, f"{x:.1%}") for name, x in coverage], _MOST_SOURCES)
    _show_verdict(found["findings"])


def _show_table(headings: Sequence[str], rows: Sequence[Sequence[object]], most: int | None = None) -> None:
    if rows:
        report.show("", report.table([*map(report.literal, headings)], rows[:most]))
    if most is not None and len(rows) > most:
        report.show(f"... and {len(rows) - most:,} more; --json lists all")


def _show_mixing(labels: dict[str, Any]) -> None:
    rows = [
        (
            name,
            f"{x['entropy']:.3f} ± {x['entropy_deviation']:.3f}",
            f"{x['true_shuffle_entropy']:.3f}",
            f"{x['entropy_ratio']:.1%}",
            *([f"{x['entropy_without_buckets']:.3f}"] if "entropy_without_buckets" in x else []),
        )
        for name, x in labels.items()
    ]
    unbucketed = ["without buckets"] if any("entropy_without_buckets" in x for x in labels.values()) else []
    _show_table(("column", "bits a batch", "true shuffle", "ratio", *unbucketed), rows)


def _show_shares(column: str, shares: list[dict[str, Any]]) -> None:
    rows = [
        ("(missing)" if x["label"] is None else x["label"], f"{x['selected']:.1%}", f"{x['streamed']:.1%}")
        for x in sorted(shares, key=lambda share: -share["selected"])
    ]
    _show_table((column, "selected", "streamed"), rows, _MOST_SHARES)


def _show_split(found: dict[str, Any]) -> None:
    parts = [
        (name, found["splits"][name], f"{x['got']:.1%}", "" if x["asked"] is None else f"{x['asked']:.1%}")
        for name, x in found["split_shares"].items()
    ]
    _show_table(("part", "cells", "share", "asked"), parts)
    spread = [(column, x["labels"], x["shared"]) for column, x in found["split_labels"].items()]
    _show_table(("column", "labels", "in several parts"), spread)


def _show_verdict(findings: list[dict[str, Any]]) -> None:
    count = len(findings)
    report.show("", f"{count} finding{'s' * (count > 1)}:" if count else "No findings.")
    for number, finding in enumerate(findings, 1):
        report.show(f"{number}. {finding['severity']} ({finding['kind']}): {finding['message']}")
        if finding["remedy"]:
            report.show(f"   {finding['remedy']}")
