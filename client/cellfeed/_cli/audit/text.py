"""An audit for the terminal. The findings come last, where they stay in view."""

from collections.abc import Sequence
from typing import Any

from cellfeed._cli import report

_MOST_SHARES, _MOST_SOURCES = 12, 20


def show_audit(found: dict[str, Any]) -> None:
    report.show(f"order: {found['order']}")
    _table(("cells", ""), [(name.replace("_", " "), count) for name, count in found["cells"].items()])
    _mixing(found["labels"])
    _table(("padding", ""), [(name, f"{share:.1%}") for name, share in found["padding"].items()])
    for column, entry in found["labels"].items():
        _shares(column, entry["shares"])
    _split(found)
    coverage = sorted(found["gene_coverage"].items(), key=lambda item: item[1])
    _table(("source (least covered first)", "genes"), [(name, f"{x:.1%}") for name, x in coverage], _MOST_SOURCES)
    _verdict(found["findings"])


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]], most: int | None = None) -> None:
    if rows:
        report.show("", report.table([*map(report.literal, headings)], rows[:most]))
    if most is not None and len(rows) > most:
        report.show(f"... and {len(rows) - most:,} more; --json lists all")


def _mixing(labels: dict[str, Any]) -> None:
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
    unbucketed = ["without buckets"] * any("entropy_without_buckets" in x for x in labels.values())
    _table(("column", "bits a batch", "true shuffle", "ratio", *unbucketed), rows)


def _shares(column: str, shares: list[dict[str, Any]]) -> None:
    rows = [
        ("(missing)" if x["label"] is None else x["label"], f"{x['selected']:.1%}", f"{x['streamed']:.1%}")
        for x in sorted(shares, key=lambda share: -share["selected"])
    ]
    _table((column, "selected", "streamed"), rows, _MOST_SHARES)


def _split(found: dict[str, Any]) -> None:
    parts = [
        (name, found["splits"][name], f"{x['got']:.1%}", "" if x["asked"] is None else f"{x['asked']:.1%}")
        for name, x in found["split_shares"].items()
    ]
    _table(("part", "cells", "share", "asked"), parts)
    spread = [(column, x["labels"], x["shared"]) for column, x in found["split_labels"].items()]
    _table(("column", "labels", "in several parts"), spread)


def _verdict(findings: list[dict[str, Any]]) -> None:
    count = len(findings)
    report.show("", f"{count} finding{'s' * (count > 1)}:" if count else "No findings.")
    for number, finding in enumerate(findings, 1):
        report.show(f"{number}. {finding['severity']} ({finding['kind']}): {finding['message']}")
        if finding["remedy"]:
            report.show(f"   {finding['remedy']}")
