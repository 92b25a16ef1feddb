"""Options that several commands share, and the files that options name."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import click

from cellfeed._connection import Connection
from cellfeed._options import Controls, Grouped, Order, Sequential, Shuffle, Split, Weighted
from cellfeed._query import CellSelection
from cellfeed_proto.errors import Error, short
from cellfeed_proto.fields import split_fields
from cellfeed_proto.files import read_text

Command = Callable[..., None]
# R heads a bare vector "x", and an unnamed column "V1".
_GENE_HEADER = re.compile(r"(?i:(gene|feature|ensembl|hgnc|var)s?[ _.]?(id|name|symbol)?s?|symbols?)|x|V1")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?|NA|")
_LIST_REMEDY = "save the names alone as UTF-8, one on each line"
Column = tuple[str, ...]


def _decorated(function: Any, *decorators: Callable[[Any], Any]) -> Any:
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


def remote(command: Command) -> Any:
    """Gives a command ADDRESS and the options that go with it as `connection`, and `--json` as `as_json`."""

    @functools.wraps(command)
    def connected(
        address: str, tls: bool, tls_ca: str, tls_cert: str, tls_key: str, retry_for: float, **rest: Any
    ) -> None:
        files = {name: path for name, path in (("ca", tls_ca), ("cert", tls_cert), ("key", tls_key)) if path}
        command(Connection(address.split(","), tls=files or tls, retry_for=retry_for), **rest)

    inner = getattr(connected, "__click_params__", [])
    connected.__click_params__ = []  # type: ignore[attr-defined]
    _decorated(
        connected,
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option("--tls", is_flag=True, help="Use TLS, with the system's authorities."),
        click.option("--tls-ca", metavar="FILE", help="Use TLS, with this authority."),
        click.option("--tls-cert", metavar="FILE", help="A client certificate."),
        click.option("--tls-key", metavar="FILE", help="Its key."),
        click.option(
            "--retry-for", default=5.0, metavar="SECONDS", show_default=True, help="How long to wait for the server."
        ),
    )
    connected.__click_params__ += inner  # type: ignore[attr-defined]
    return _decorated(connected, click.command(), click.argument("address"))


def selecting(command: Command) -> Any:
    """Gives a command DATASET and `--layer`, and the options that select cells as `cells`."""

    @functools.wraps(command)
    def with_cells(
        *arguments: Any,
        sources: tuple[str, ...],
        where: str | None,
        rows: str | None,
        split: str | None,
        split_by: tuple[str, ...],
        split_seed: int,
        **rest: Any,
    ) -> None:
        listed = None if rows is None else _rows_in(rows)
        cells = CellSelection(sources or None, where, listed, _first_part(split, split_by, split_seed))
        command(*arguments, cells=cells, **rest)

    return _decorated(
        with_cells,
        click.argument("dataset", required=False),
        click.option("--layer", default="X", show_default=True, help="The matrix to read."),
        click.option("--source", "sources", multiple=True, metavar="ID", help="A source to take. [default: all]"),
        click.option("--where", metavar="FILTER", help="A filter on obs."),
        click.option("--rows", metavar="FILE", help="Row numbers, one on each line."),
        click.option("--split", metavar="PARTS", help="train=0.9,val=0.1, or the parts as JSON. The first is taken."),
        click.option("--split-by", multiple=True, metavar="COLUMN", help="What to keep in one part. May be repeated."),
        click.option("--split-seed", default=0, help="Of the split."),
    )


def _rows_in(path: str) -> list[int]:
    try:
        return list(map(int, read_text(path).split()))
    except ValueError:
        raise Error(f"--rows {path}: it holds more than whole numbers; save one on each line, with no header") from None
    except Error as error:
        raise Error(f"--rows {path}: {error}") from None


def _first_part(split: str | None, by: tuple[str, ...], seed: int) -> Split | None:
    if not split:
        if by or seed:
            raise Error(f"{'--split-by' if by else '--split-seed'} needs the parts; give --split")
        return None
    if not by:
        raise Error("--split needs --split-by: a column such as the donor, or feed_name to split cell by cell")
    parts = _parts_of(split)
    return Split(next(iter(parts), ""), parts, by, seed)


def allowing(command: Command) -> Any:
    return click.option("--allow", multiple=True, metavar="CODE", help="A finding to go on despite.")(command)


def ordered(command: Command) -> Any:
    """Gives a command the options of an order as `order`."""

    @functools.wraps(command)
    def with_order(
        *arguments: Any,
        order: str,
        block_size: str,
        window: int,
        by: tuple[str, ...],
        size: int,
        bucket_by: str | None,
        bucket_size: int,
        no_replace: bool,
        controls: str | None,
        match: tuple[str, ...],
        drop_unmatched: bool,
        cross_split: bool,
        **rest: Any,
    ) -> None:
        if (controls and order != "grouped") or (not controls and (match or drop_unmatched or cross_split)):
            raise Error("--match, --drop-unmatched and --cross-split need --controls, and that needs --order grouped")
        paired = Controls(controls, match, "drop" if drop_unmatched else "error", cross_split) if controls else None
        orders: dict[str, Callable[[], Order]] = {
            "shuffle": lambda: Shuffle(_block_size(block_size), window, bucket_by, bucket_size),
            "sequential": Sequential,
            "weighted": lambda: Weighted(by, replace=not no_replace),
            "grouped": lambda: Grouped(by, size, paired),
        }
        if by and order not in ("weighted", "grouped"):
            raise Error("--by belongs to --order weighted or grouped; give one of those")
        if bucket_by and order != "shuffle":
            raise Error("--bucket-by belongs to --order shuffle; give that, or leave it out")
        if no_replace and order != "weighted":
            raise Error("--no-replace belongs to --order weighted; give that, or leave it out")
        command(*arguments, order=orders[order](), **rest)

    return _decorated(
        with_order,
        click.option("--order", type=click.Choice(["shuffle", "sequential", "weighted", "grouped"]), default="shuffle"),
        click.option(
            "--block-size", default=str(Shuffle.block_size), show_default=True, help="Of the shuffle, or auto."
        ),
        click.option("--window", default=Shuffle.window, show_default=True, help="Of the shuffle."),
        click.option(
            "--bucket-by", metavar="COLUMN", help="What to sort the shuffle's windows by, such as feed_detected."
        ),
        click.option("--bucket-size", default=Shuffle.bucket_size, show_default=True, help="The cells in a bucket."),
        click.option("--by", multiple=True, metavar="COLUMN", help="What to balance, or to group by."),
        click.option("--no-replace", is_flag=True, help="Weighted: repeat no cell before its class is used up."),
        click.option("--size", default=1, help="The cells in a grouped set."),
        click.option("--controls", metavar="FILTER", help="Grouped: the cells that are controls."),
        click.option("--match", multiple=True, metavar="COLUMN", help="What a cell shares with its control."),
        click.option("--drop-unmatched", is_flag=True, help="Leave out cells that have no control."),
        click.option("--cross-split", is_flag=True, help="Take controls from every part of the split."),
    )


def _block_size(text: str) -> Any:
    return int(text) if text.lstrip("+-").isdecimal() else text


def _parts_of(text: str) -> Any:
    """A split's parts, from JSON or from `train=0.9,val=0.1`."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        return {name.strip(): float(share) for name, share in (item.split("=") for item in text.split(","))}
    except ValueError:
        raise Error(f"--split {text!r} is wrong; write train=0.9,val=0.1, or the parts as JSON") from None


def read_gene_list(path: str) -> list[str]:
    """The distinct names in one column, one row, or a column of a table. A header and row numbers are left out."""
    try:
        names = list(dict.fromkeys(filter(None, _names(_columns(read_text(path)), path))))
    except Error as error:
        raise Error(f"--genes {path}: {str(error).partition('; ')[0]}; {_LIST_REMEDY}") from None
    if not names:
        raise Error(f"--genes {path}: it lists no gene; {_LIST_REMEDY}")
    return names


def _columns(text: str) -> list[Column]:
    """Those that hold anything. A single row counts as a column."""
    fields = split_fields(text)
    if not len(fields.columns[0]):
        row = fields.first if len(fields.first) > 1 else fields.first[0].split()
        return [tuple(name.strip('"') for name in row)]
    columns = [tuple(column.to_pylist()) for column in fields.with_first()]
    if any("\n" in name for column in columns for name in column):
        raise Error("a quote is not closed on its own line")
    return list(filter(any, columns))


def _is_numbers(cells: Column) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _is_row_numbers(column: Column) -> bool:
    """They have no header, or else they count from 0 or 1."""
    counts = [tuple(map(str, range(first, first + len(column)))) for first in (0, 1)]
    return column in counts or (not column[0] and all(map(str.isdecimal, column[1:])))


def _has_header(columns: list[Column]) -> bool:
    if not columns[0][0] or any(_GENE_HEADER.fullmatch(column[0]) for column in columns):
        return True
    return any(_is_numbers(column[1:]) and not _is_numbers(column[:1]) for column in columns[1:])


def _names(columns: list[Column], path: str) -> Column:
    """The one column headed as genes, or else the first. Other text may be genes too, so leaving it out is told."""
    if not columns:
        return ()
    start = int(_has_header(columns))
    if len(columns) > 1 and _is_row_numbers(columns[0]):
        columns = columns[1:]
    headed = [column for column in columns if _GENE_HEADER.fullmatch(column[0])]
    chosen = (headed or columns)[0]
    others = [column for column in headed or columns if column is not chosen]
    if not all(_is_numbers(column[start:]) and not _is_numbers(chosen[start:]) for column in others):
        click.echo(
            f"warning: --genes {path} has several columns, and only the one that starts with {short(chosen[0])} "
            f"is read; to check others, {_LIST_REMEDY}",
            err=True,
        )
    return chosen[start:]
