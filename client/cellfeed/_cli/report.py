"""Terminal output. The server's commands get this module as click's context object.

rich is imported only when something is drawn, so a server that writes to a log never loads it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from cellfeed._terminal import idle as idle
from cellfeed._terminal import progress as progress
from cellfeed._terminal import show_compiling as show_compiling
from cellfeed_proto.errors import size_text, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.v1 import feed_pb2 as pb

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

_MOST_SOURCES = 20
_MOST_ROWS = 60
_MOST_FINDINGS = 30
_OVERLAP = (
    "overlap: the share of a source's genes that other sources have too, or of theirs if they have fewer. "
    "Sources with the same genes count as one."
)


def literal(value: object) -> Text:
    """A value as text in which nothing acts as markup or as a terminal control."""
    from rich.text import Text

    text = f"{value:,}" if type(value) is int else str(value)
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))


def table(headings: Sequence[str | Text], rows: Iterable[Sequence[object]]) -> Table:
    from rich.table import Table

    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(literal, row))
    return result


def show(*parts: str | Table) -> None:
    from rich.console import Console

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 240
    for part in parts:
        console.print(literal(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def show_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def show_description(data: dict[str, Any]) -> None:
    show(f"{data['name']}: {data['n_cells']:,} cells, {data['n_genes']:,} genes, fingerprint {data['fingerprint']}")
    sources = data["sources"]
    total = len(data["sources"])
    if total > _MOST_SOURCES:
        sources = sorted(sources, key=lambda source: source["gene_overlap"])[:_MOST_SOURCES]
    sections: dict[tuple[str, ...], list[tuple[Any, ...]]] = {
        ("layer", "genes", "type", "values", "cache needed", "missing in"): [
            (x["name"], x["n_genes"], x["dtype"], x["values"], size_text(x["cache_bytes"]), _lacking(x, total))
            for x in data["layers"]
        ],
        ("modality", "features", "type", "cells"): [
            (x["name"], x["n_features"], x["dtype"], x["n_cells"]) for x in data["modalities"]
        ],
        ("column", "type", "missing in"): [
            (x["name"], x["type"], _lacking(x, total))
            for x in sorted(data["columns"], key=lambda x: len(x["missing_in"]))
        ],
        ("obsm", "type", "shape"): [(x["name"], x["dtype"], x["shape"]) for x in data["obsm"]],
        ("obsp",): [(name,) for name in data["obsp"]],
        ("source", "format", "cells", "fast path", "storage"): [
            (x["id"], x["format"], x["n_cells"], "yes" if x["fast_path"] else "no", x["storage"]) for x in sources
        ],
        ("source", "genes", "overlap", "named like", "could be gene_key"): [
            (x["id"], x["n_genes"], f"{x['gene_overlap']:.0%}", ", ".join(x["example_genes"]), _gene_keys(x))
            for x in sources
            if x["n_genes"]
        ],
        ("option", "matched", "not matched, such as"): [
            (x["option"], f"{x['matched']:,} of {x['total']:,} {x['of']}", some(x["unmatched"][:5]))
            for x in data["matches"]
        ],
    }
    for headings, rows in sections.items():
        if rows:
            show("", table(headings, rows[:_MOST_ROWS]), *_rest(len(rows) - _MOST_ROWS))
            if "overlap" in headings:
                show(_OVERLAP)
            if headings[0] == "source" and total > _MOST_SOURCES:
                show(f"These are the {_MOST_SOURCES} of {total:,} sources with the least overlap; --json lists all.")
    show_findings(data["findings"])


def show_findings(findings: list[dict[str, Any]]) -> None:
    """They are `Finding` messages as plain data."""
    lines = (f"{x['severity']} ({x['code']}): {Finding.of(pb.Finding(**x))}" for x in findings[:_MOST_FINDINGS])
    show("", *(lines if findings else ["No findings."]), *_rest(len(findings) - _MOST_FINDINGS))


def _lacking(part: dict[str, Any], n_sources: int) -> str:
    ids = part["missing_in"]
    return some(ids) if len(ids) < 2 else f"{len(ids):,} of {n_sources:,} sources"


def _gene_keys(source: dict[str, Any]) -> str:
    if not source["gene_keys_read"]:
        return "not read"
    return ", ".join(f"{key} ({example})" for key, example in source["gene_keys"].items()) or "no other column"


def _rest(count: int) -> list[str]:
    return [f"and {count:,} more; --json lists all"] if count > 0 else []
