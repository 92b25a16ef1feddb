"""Reports as plain data and as text, for the commands of both sides."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from google.protobuf.message import Message
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from cellfeed_proto.errors import size_text, some


class Advance(Protocol):
    def __call__(self, done: int, total: int) -> None: ...


def plain(value: Any) -> Any:
    """A protobuf message as dicts, lists and numbers. Protobuf's own JSON form makes strings of 64-bit integers."""
    if isinstance(value, Message):
        return {field.name: plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | bytes | int | float):
        return value
    return (
        {key: plain(item) for key, item in sorted(value.items())} if hasattr(value, "items") else [*map(plain, value)]
    )


def literal(value: object) -> Text:
    """A value as text in which nothing acts as markup or as a terminal control."""
    text = f"{value:,}" if type(value) is int else str(value)
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))


def table(headings: Sequence[str | Text], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(literal, row))
    return result


def show(*parts: str | Table) -> None:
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
    }
    for headings, rows in sections.items():
        if rows:
            show("", table(headings, rows))
    show("", *(f"warning: {warning}" for warning in data["warnings"]))


@contextmanager
def progress(title: str, hidden: bool = False) -> Iterator[Advance]:
    """A progress bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    if hidden or not console.is_terminal:
        yield lambda done, total: None
        return
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
