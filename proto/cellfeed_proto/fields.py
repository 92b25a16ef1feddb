"""The one reader of tables as people, spreadsheets, R and pandas save them. Every field is text."""

import csv
import io
import re
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from cellfeed_proto.errors import DataError, one_line, short

DELIMITERS = "\t,;|"
_BLANK_LINES = r"([ \t,;\"]*\n)*"
_HEAD_CHARS = 1_000_000
_HEAD_LINES = 20
_SPACED = re.compile(r'" \S|\S "|^[-.\d]+ \S')  # As R parts fields, beside a quote or after a number.
_ROW_NAME = re.compile(r'"|1[\t,; ]')


class SplitText(NamedTuple):
    """Trimmed, and without blank lines. Whether the first line is a header is for the caller to say."""

    first: list[str]  # It begins with a blank where R gave the column of row names no header.
    columns: list[pa.Array]  # Of the other lines.
    delimiter: str

    def with_first(self) -> list[pa.Array]:
        """The columns of a table that has no header."""
        pairs = zip(self.first, self.columns, strict=True)
        return [pa.concat_arrays([pa.array([field], column.type), column]) for field, column in pairs]


def split_fields(text: str, delimiters: str = DELIMITERS) -> SplitText:
    """`text` has plain line ends."""
    text = re.sub(rf"\A{_BLANK_LINES}(\"?sep=.\"?\n)?{_BLANK_LINES}", "", text, count=1)
    head = text[:_HEAD_CHARS]
    header = head.partition("\n")[0]
    if not header.strip():
        raise DataError("it is empty")
    lines = list(islice((line for line in head.split("\n") if line.strip(' \t,;"')), _HEAD_LINES))
    delimiter = _delimiter(lines, delimiters)
    first = _first_fields(lines, delimiter)
    places = [str(place) for place in range(len(first))]
    data = text.encode() + b"\n"
    del text  # The file may be large, so each copy of it goes as soon as the next is made.
    try:
        untrimmed = pacsv.read_csv(
            pa.BufferReader(data),
            pacsv.ReadOptions(column_names=places, skip_rows_after_names=1, use_threads=False),
            pacsv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(' \t,;"') else "skip",
            ),
            pacsv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_string())),
        ).columns
    except pa.ArrowInvalid as error:
        raise DataError(
            f"its rows do not match its header {short(header)} ({one_line(error)}); "
            "put the header on the first line, and give every row as many fields (in R, use write.csv)"
        ) from None
    del data
    columns = []
    filled = pa.repeat(False, len(untrimmed[0]))
    while untrimmed:
        columns.append(pc.utf8_trim_whitespace(untrimmed.pop(0)).combine_chunks())
        filled = pc.or_(filled, pc.not_equal(columns[-1], ""))
    return SplitText(first, [column.filter(filled) for column in columns] if filled.false_count else columns, delimiter)


def _delimiter(lines: list[str], delimiters: str) -> str:
    """The one that most lines have, and among equals a tab, or the commonest in the first. A tab stands for none."""
    bare = [re.sub(r'"[^"]*"', '""', line).strip(" ") for line in lines]

    def support(mark: str) -> tuple[int, bool, int]:
        return sum(mark in line for line in bare), mark == "\t", bare[0].count(mark)

    best = max(delimiters, key=support)
    if best in bare[0] or 2 * support(best)[0] >= len(bare):
        return best
    return " " if 2 * sum(_SPACED.search(line) is not None for line in bare) >= len(bare) else "\t"


def _first_fields(lines: list[str], delimiter: str) -> list[str]:
    """After a blank one, if the line leaves out the row names' column as R's write.table does."""
    try:
        first, *rows = islice(csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter), 2)
    except csv.Error as error:
        raise DataError(f"it is no table ({error}); close each quote on its own line") from None
    one_short = bool(rows) and len(rows[0]) == len(first) + 1 and bool(rows[0][-1].strip())
    # Without R's quotes or row numbers, one name may be a title, and one more comma may be part of a value.
    is_doubtful = one_short and (len(first) == 1 or delimiter == ",") and not _ROW_NAME.match(lines[1])
    return [""] * (one_short and not is_doubtful) + [field.strip() for field in first]


def counts_up(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether it begins as the row numbers of R or pandas do."""
    head = [str(value) for value in column[:_HEAD_LINES].to_pylist()]
    return any(head == [str(first + i) for i in range(len(head))] for first in (0, 1))
