"""A file of gene names: one column, one row, or a column of a table."""

import csv
import re
from itertools import zip_longest

import click

from cellfeed_proto.errors import Error, short
from cellfeed_proto.text import read_text

# R heads a bare vector "x", and an unnamed column "V1".
_GENE_HEADER = re.compile(r"(?i:(gene|feature|ensembl|hgnc|var)s?[ _.]?(id|name|symbol)?s?|symbols?)|x|V1")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?|NA|")
_REMEDY = "save the names alone, one on each line"
Column = tuple[str, ...]


def read_gene_list(path: str) -> list[str]:
    """The distinct names, in order. A header and row numbers are left out."""
    try:
        names = list(dict.fromkeys(filter(None, _names(_columns(read_text(path)), path))))
    except csv.Error as error:
        raise Error(f"--genes {path}: {error}; {_REMEDY}") from None
    except Error as error:
        raise Error(f"--genes {path}: {error}") from None
    if not names:
        raise Error(f"--genes {path}: it lists no gene; {_REMEDY}")
    return names


def _delimiter(lines: list[str]) -> str:
    """A name on a line of its own may hold spaces."""
    spaced = len(lines) == 1 or any('" "' in line for line in lines)
    unquoted = re.sub('"[^"]*"', "", "\n".join(lines))
    return next((mark for mark in "\t;," if mark in unquoted), " " if spaced else ",")


def _columns(text: str) -> list[Column]:
    """Those that hold anything. A single row counts as a column."""
    lines = [line.strip(" ") for line in text.split("\n") if line.strip(' \t,;"')]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=_delimiter(lines), skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    if any("\n" in cell for row in rows for cell in row):
        raise Error(f"a quote is not closed on its own line; {_REMEDY}")
    if len(rows) == 1:
        return [tuple(rows[0])]
    if rows and all(len(row) == len(rows[0]) + 1 and row[0].isdecimal() for row in rows[1:]):
        rows[0].insert(0, "")  # R's write.table gives its row numbers no header.
    columns = [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    if len(columns) > 1 and (odd := next((row for row in rows if len(row) != len(rows[0])), None)):
        raise Error(f"it is neither a list nor a table: {short(odd)} is not as long as {short(rows[0])}; {_REMEDY}")
    return columns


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
            f"is read; to check others, {_REMEDY}",
            err=True,
        )
    return chosen[start:]
