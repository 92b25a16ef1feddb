"""Terminal output. The server's commands get this module as click's context object.

rich is imported only when something is drawn, so a server that writes to a log never loads it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from cellfeed._progress import progress as progress
from cellfeed_proto.errors import size_text, some

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text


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
    sections: dict[tuple[str, ...], list[tuple[Any, ...]]] = {
        ("layer", "genes", "type", "values", "cache needed"): [
            (x["name"], x["n_genes"], x["dtype"], x["values"], size_text(x["cache_bytes"])) for x in data["layers"]
        ],
        ("modality", "features", "type", "cells"): [
            (x["name"], x["n_features"], x["dtype"], x["n_cells"]) for x in data["modalities"]
        ],
        ("column", "type", "missing in"): [(x["name"], x["type"], some(x["missing_in"], 3)) for x in data["columns"]],
        ("obsm", "type", "shape"): [(x["name"], x["dtype"], x["shape"]) for x in data["obsm"]],
        ("source", "format", "cells", "genes", "overlap", "fast path", "storage"): [
            (
                *(x[key] for key in ("id", "format", "n_cells", "n_genes")),
                f"{x['gene_overlap']:.0%}",
                "yes" if x["fast_path"] else "no",
                x["storage"],
            )
            for x in data["sources"]
        ],
        ("option", "matched", "not matched, such as"): [
            (x["option"], f"{x['matched']:,} of {x['total']:,} {x['of']}", some(x["unmatched"][:5]))
            for x in data["matches"]
        ],
    }
    for headings, rows in sections.items():
        if rows:
            show("", table(headings, rows))
    show("", *(f"warning: {warning}" for warning in data["warnings"]))
