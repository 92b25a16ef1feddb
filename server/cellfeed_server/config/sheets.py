"""Tables as people and spreadsheets save them. Every field is read as text, and `typed` finds the numbers."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, short
from cellfeed_proto.fields import split_fields
from cellfeed_proto.files import read_text
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.config.options import is_url

ROW_NUMBER_HEADERS = ("", "unnamed:_0", "__index_level_0__")
_MISSING = pa.array(
    ["", "NA", "N/A", "n/a", "#N/A", "#DIV/0!", "#VALUE!", "NaN", "nan", "<NA>", "NULL"], pa.large_string()
)
_WHOLE = r"^[-+]?(0|[1-9]\d{0,17})$"  # Leading zeros mark an identifier.
_DECIMAL = r"^[-+]?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|[iI]nf)$"
_GROUP_MARKS = ",' \u00a0\u202f"
_AMOUNT = r"^-\d*[.,]\d|[.,](0\d|\d{3})|[eE]-"  # No cluster is called -0.5, 3.05, 0.125 or 1e-3.
_IDENTIFIER = r"^\pL.*\d$"  # Such as D12.
_NUMERAL = r"^[-+.\d][-+.,\deE]*$"


def plain_header(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_table(path: str) -> tuple[pa.Table, str]:
    """A CSV file as `read_sheet` gives it, or a Parquet file with "" for its delimiter."""
    import pyarrow.parquet as pq

    if is_url(path):
        raise DataError("a table is a local file; download it")
    with open(path, "rb") as file:
        parquet = file.read(4) == b"PAR1"
    return (pq.read_table(path).unify_dictionaries(), "") if parquet else read_sheet(path)


def read_sheet(path: str) -> tuple[pa.Table, str]:
    """A CSV file with a header as text columns, without the nameless blank ones; and its delimiter."""
    names, fields, delimiter = split_fields(read_text(path))
    columns = {}
    for name, column in zip(names, fields, strict=True):
        if name or pc.any(pc.not_equal(column, "")).as_py():
            if name in columns:
                remedy = "give each column its own name" if name else "put a header of one row on the first line"
                raise DataError(f"its header {short(delimiter.join(names))} names {name!r} twice; {remedy}")
            columns[name] = column
    return pa.table(columns), delimiter


def as_numbers(texts: pa.Array) -> pa.Array | None:
    """The booleans or numbers that text spells, with a point for decimals; None if it spells neither."""
    texts = with_missing(texts)
    distinct = texts.unique().drop_null()
    if _all_match(distinct, _WHOLE):
        return pc.utf8_ltrim(texts, "+").cast(pa.int64())
    if _all_match(distinct, "(?i)^(true|false)$"):
        return pc.equal(pc.utf8_lower(texts), "true")
    return texts.cast(pa.float64()) if _all_match(distinct, _DECIMAL) else None


class Doubt(NamedTuple):
    """Why a column that looks like numbers is text."""

    cause: str
    remedy: str
    is_measure: bool  # Its numbers are amounts, such as ages, and not the names of clusters or donors.


def typed(name: str, texts: pa.Array, delimiter: str) -> tuple[pa.Array, Doubt | None]:
    """A column as numbers if that keeps its labels apart, else as text, with the reason if it looks like numbers."""
    texts = with_missing(texts)
    distinct = texts.unique().drop_null()
    if not len(distinct):
        return texts, None
    _refuse_grouped_digits(name, distinct, delimiter)
    decimal_commas = delimiter != "," and not _any_match(distinct, r"\.")

    def read(values: pa.Array) -> pa.Array | None:
        return as_numbers(pc.replace_substring(values, ",", ".") if decimal_commas else values)

    if (numbers := read(distinct)) is None:
        return texts, stray_text(texts)
    if (merged := _merged(distinct, numbers)) and not _any_match(distinct, _AMOUNT):
        cause = f"it holds labels, since {merged[0]!r} and {merged[1]!r} would be one number"
        return texts, Doubt(cause, "if they are one, write them alike", is_measure=not _is_subcluster(merged))
    return read(texts), None


def doubt_about(column: str, doubt: Doubt) -> Finding:
    """A column of amounts is refused when it is used."""
    cause = f"column {column!r}: {doubt.cause}"
    if doubt.is_measure:
        return Finding("mixed_kinds", cause, doubt.remedy, Subject("column", column))
    return Finding("read_as", cause)


def with_missing(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(texts, _MISSING), pa.scalar(None, texts.type), texts)


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py())


def _any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def _refuse_grouped_digits(name: str, distinct: pa.Array, delimiter: str) -> None:
    """1,234 is a thousand to some and a fraction to others. So is 1.234, where semicolons suggest decimal commas."""
    for mark in _GROUP_MARKS + "." * (delimiter == ";"):
        marked = distinct.filter(pc.match_substring(distinct, mark))
        point = ".,".replace(mark, "")
        if len(marked) and _all_match(distinct, rf"^[-+]?(0|[1-9]\d{{0,2}}([{mark}]\d{{3}})*)([{point}]\d+)?$"):
            raise DataError(
                f"column {name!r} has the ambiguous number {marked[0].as_py()!r}; "
                "save it like 1234.5, with commas between fields"
            )


def _merged(distinct: pa.Array, numbers: pa.Array) -> list[str]:
    """Two texts that spell one number, such as 3.1 and 3.10, if there are any. -0.0 and 0.0 are two numbers."""
    if pa.types.is_boolean(numbers.type):
        return []
    bits = numbers.to_numpy().view(np.int64)
    order = np.argsort(bits, kind="stable")
    same = np.flatnonzero(bits[order][1:] == bits[order][:-1])
    return distinct.take(order[same[0] : same[0] + 2]).to_pylist() if len(same) else []


def _is_subcluster(merged: list[str]) -> bool:
    """3.1 and 3.10 may be two parts of cluster 3. 1 and 1.0, or 0.5 and 0.50, are one amount."""
    return all(re.fullmatch(r"\d+[.,][1-3]0?", text) for text in merged)


def stray_text(texts: pa.Array) -> Doubt | None:
    """For a column of text that is mostly numbers."""
    texts = texts.drop_null()
    is_numeral = pc.match_substring_regex(texts, _NUMERAL)
    is_numeral = pc.and_(is_numeral, pc.match_substring_regex(texts, r"\d\.?$"))
    others = texts.filter(pc.invert(is_numeral))
    if not 0 < 2 * len(others) < len(texts):
        return None
    numerals = texts.filter(is_numeral).unique()
    are_ids = _all_match(numerals, r"^\d+$") and _any_match(others.unique(), _IDENTIFIER)
    is_measure = not are_ids and not _could_be_names(numerals)
    cause = f"it is mostly numbers, but {others[0].as_py()!r} makes it labels"
    return Doubt(cause, "write a number there, or leave the field blank", is_measure)


def _could_be_names(numerals: pa.Array) -> bool:
    """Clusters and chromosomes are counted from 0 or 1 with few gaps, and donors' numbers are long or begin with 0."""
    if _all_match(numerals, r"^(0\d+|\d{5,})$"):
        return True
    if not _all_match(numerals, r"^\d{1,4}(,\d\d?)?$"):  # scanpy calls the parts of cluster 3 "3,0" and "3,1".
        return False
    whole = np.unique(pc.replace_substring_regex(numerals, ",.*", "").cast(pa.int64()).to_numpy())
    return bool(whole[0] <= 1 and whole[-1] < 2 * len(whole))
