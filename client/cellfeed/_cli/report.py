"""Terminal output. The server's commands get this module as click's context object.

rich is imported only when something is drawn, so a server that writes to a log never loads it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from cellfeed import _description
from cellfeed._terminal import idle as idle
from cellfeed._terminal import progress as progress
from cellfeed._terminal import show_compiling as show_compiling

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text


def literal(value: object) -> Text:
    """A value as text in which nothing acts as markup or as a terminal control."""
    from rich.text import Text

    return Text(_description.printable(value))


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
    show(*(part if isinstance(part, str) else table(*part) for part in _description.parts(data)))
