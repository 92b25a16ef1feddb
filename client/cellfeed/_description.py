"""A dataset's description as lines and tables, for a terminal or a notebook."""

import html
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from cellfeed_proto.errors import Error, size_text, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.v1 import feed_pb2 as pb

Grid = tuple[Sequence[str], Sequence[Sequence[object]]]  # Headings and rows.
_MOST_COUNTED_CELLS = 20_000_000  # Counting reads each column of labels whole.
_MOST_SOURCES = 20
_MOST_ROWS = 60
_MOST_FINDINGS = 30
_FOR_ALL = "--json lists all, as does dict(description) in Python"
_OVERLAP = (
    "overlap: the share of a source's genes that other sources have too, or of theirs if they have fewer. "
    "Sources with the same genes count as one."
)


class Description(dict[str, Any]):
    """A dict that shows itself as tables. `count` gives the table COUNTS for some columns."""

    def __init__(self, data: dict[str, Any], count: Callable[[list[str]], Any]) -> None:
        super().__init__(data)
        self._count = count

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the connection, which may hold a token."""
        return dict, (dict(self),)

    @cached_property
    def label_counts(self) -> dict[str, str]:
        """By column, in words. It is empty if they cannot be counted now."""
        columns = [column["name"] for column in self["columns"] if column["type"] == "labels"]
        try:
            rows = self._count(columns).to_pylist() if self["n_cells"] <= _MOST_COUNTED_CELLS else []
        except Error:
            return {}
        found: dict[str, str] = {}
        for row in rows:
            before = f"{found[row['column']]}," if row["column"] in found else f"of {row['labels']:,}:"
            found[row["column"]] = f"{before} {row['label']} ({row['cells']:,})"
        return found

    def __repr__(self) -> str:
        return "\n".join(printable(part) if isinstance(part, str) else _as_text(*part) for part in parts(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return "\n".join(_tag("p", part) if isinstance(part, str) else _as_html(*part) for part in parts(self) if part)


def printable(value: object) -> str:
    """With nothing that acts as a terminal control."""
    text = f"{value:,}" if type(value) is int else str(value)
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _as_text(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _tag(name: str, value: object) -> str:
    return f'<{name} style="text-align: left">{html.escape(printable(value))}</{name}>'


def _as_html(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[_tag("th", name) for name in headings], *([_tag("td", value) for value in row] for row in rows)]
    return f"<table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table>"


def parts(data: dict[str, Any]) -> Iterator[str | Grid]:
    yield f"{data['name']}: {data['n_cells']:,} cells, {data['n_genes']:,} genes, fingerprint {data['fingerprint']}"
    counts = data.label_counts if isinstance(data, Description) else {}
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
        ("column", "type", "missing in", *["commonest labels"] * bool(counts)): [
            (x["name"], x["type"], _lacking(x, total), *[counts.get(x["name"], "")] * bool(counts))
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
            yield ""
            yield headings, rows[:_MOST_ROWS]
            yield from _rest(len(rows) - _MOST_ROWS)
            if "overlap" in headings:
                yield _OVERLAP
            if headings[0] == "source" and total > _MOST_SOURCES:
                yield f"These are the {_MOST_SOURCES} of {total:,} sources with the least overlap; {_FOR_ALL}."
    yield from ("", *finding_lines(data["findings"]))


def finding_lines(findings: list[dict[str, Any]]) -> list[str]:
    """They are `Finding` messages as plain data."""
    lines = [f"{x['severity']} ({x['code']}): {Finding.of(pb.Finding(**x))}" for x in findings[:_MOST_FINDINGS]]
    return [*(lines or ["No findings."]), *_rest(len(findings) - _MOST_FINDINGS)]


def _lacking(part: dict[str, Any], n_sources: int) -> str:
    ids = part["missing_in"]
    return some(ids) if len(ids) < 2 else f"{len(ids):,} of {n_sources:,} sources"


def _gene_keys(source: dict[str, Any]) -> str:
    if not source["gene_keys_read"]:
        return "not read"
    return ", ".join(f"{key} ({example})" for key, example in source["gene_keys"].items()) or "no other column"


def _rest(count: int) -> list[str]:
    return [f"and {count:,} more; {_FOR_ALL}"] if count > 0 else []
