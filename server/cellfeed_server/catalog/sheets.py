"""Tables as people and spreadsheets save them."""

import csv
import io
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from cellfeed_proto.errors import DataError, one_line, short
from cellfeed_proto.text import read_text

_MISSING = pa.array(
    ["", "NA", "N/A", "n/a", "#N/A", "#DIV/0!", "#VALUE!", "NaN", "nan", "<NA>", "NULL"], pa.large_string()
)
_WHOLE = r"^[-+]?(0|[1-9]\d{0,17})$"
_DECIMAL = r"^[-+]?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|[iI]nf)$"
_SEPARATED = r"^[-+]?(\d{1,3}([,.' \x{a0}\x{202f}]\d{3})*|\d+)([.,]\d+)?([eE][-+]?\d+)?$"


def plain_header(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_sheet(path: str) -> pa.Table:
    """A CSV file as trimmed text columns, without its blank rows and nameless blank columns."""
    text = re.sub(r"\A([ \t,;\"]*\n)*(\"?sep=.\"?\n)?([ \t,;\"]*\n)*", "", read_text(path), count=1)
    first = text[: text.find("\n")] if "\n" in text else text
    if not first.strip():
        raise DataError("it is empty; it needs a header and rows")
    delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", first).count)
    names = [name.strip() for name in next(csv.reader(io.StringIO(text[:1_000_000]), delimiter=delimiter))]
    places = [str(place) for place in range(len(names))]
    try:
        table = pacsv.read_csv(
            pa.BufferReader((text + "\n").encode()),
            pacsv.ReadOptions(column_names=places, use_threads=False),
            pacsv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(' \t,;"') else "skip",
            ),
            pacsv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_string())),
        )[1:]
    except pa.ArrowInvalid as error:
        raise DataError(
            f"its rows do not match its header {short(first)} ({one_line(error)}); "
            "put the header on the first line, and give every row as many fields"
        ) from None
    columns, filled = {}, pa.repeat(False, len(table))
    for name, column in zip(names, table.columns, strict=True):
        column = pc.utf8_trim_whitespace(column).combine_chunks()
        present = pc.not_equal(column, "")
        if name or pc.any(present).as_py():
            if name in columns:
                remedy = "give each column its own name" if name else "put a header of one row on the first line"
                raise DataError(f"its header {short(first)} names {name!r} twice; {remedy}")
            columns[name], filled = column, pc.or_(filled, present)
    return pa.table(columns, metadata={"delimiter": delimiter}).filter(filled)


def _all_match(values: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(values, pattern)).as_py())


def typed(name: str, values: pa.Array, dots_may_group: bool = False) -> pa.Array:
    """Text as the numbers or booleans it spells. Leading zeros mark an identifier, which stays text."""
    values = pc.if_else(pc.is_in(values, _MISSING), pa.scalar(None, values.type), values)
    distinct = values.unique().drop_null()
    if not len(distinct):
        return values
    if _all_match(distinct, "(?i)^(true|false)$"):
        return pc.equal(pc.utf8_lower(values), "true")
    if _all_match(distinct, _WHOLE):
        return pc.utf8_ltrim(values, "+").cast(pa.int64())
    if (
        dots_may_group
        and _all_match(distinct, r"^[-+]?(\d{1,3}|[1-9]\d{0,2}(\.\d{3})+)$")
        and (dotted := distinct.filter(pc.match_substring(distinct, ".")).to_pylist())
    ):
        raise _ambiguous(name, dotted[0])
    if _all_match(distinct, _DECIMAL):
        return values.cast(pa.float64())
    if _all_match(distinct, _SEPARATED) and not _all_match(distinct, r"^[-+\d.eE]+$"):
        pointed = pc.replace_substring(distinct, ",", ".")
        could_be_thousands = _all_match(distinct, r"^[-+]?([1-9]\d{0,2}(,\d{3})+|\d{1,3})$")
        if _all_match(distinct, r"^[^.]*$") and _all_match(pointed, _DECIMAL) and not could_be_thousands:
            return pc.replace_substring(values, ",", ".").cast(pa.float64())
        odd = distinct.filter(pc.invert(pc.match_substring_regex(distinct, _DECIMAL)))[0].as_py()
        raise _ambiguous(name, odd)
    return values


def stray_text(values: pa.Array) -> str | None:
    """A value that keeps a column of mostly numbers from being read as numbers."""
    if not pa.types.is_large_string(values.type):
        return None
    values = values.drop_null()
    others = values.filter(pc.invert(pc.match_substring_regex(values, r"^[-+.\d][-+.\deE]*$")))
    return others[0].as_py() if 0 < 2 * len(others) < len(values) else None


def _ambiguous(name: str, value: str) -> DataError:
    return DataError(
        f"column {name!r} has the ambiguous number {value!r}; save it like 1234.5, with commas between fields"
    )
