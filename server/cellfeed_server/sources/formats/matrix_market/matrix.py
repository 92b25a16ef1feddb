"""A Matrix Market file's header and entries. Arrow parses the entries, a block of lines at a time."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from cellfeed_proto.errors import DataError, one_line, short
from cellfeed_proto.native import Array, kernel
from cellfeed_server.sources.base import CsrRows
from cellfeed_server.sources.matrices.row_copy import CopiedByRow, LooseEntries
from cellfeed_server.sources.matrices.sparse import check_shape
from cellfeed_server.sources.storage.ranged import RangedFile

BLOCK_BYTES = 4 << 20
_SAMPLE_BYTES = 64 << 10
_LONGEST_LINE = 1 << 20
_SHORT_LINE = 16  # A shorter comment takes as long to pass over.
_BANNER = ["%%matrixmarket", "matrix"]
_TYPES = {
    "integer": pa.int32(),  # As in Cell Ranger's HDF5.
    "unsigned-integer": pa.int64(),
    "real": pa.float64(),
    "double": pa.float64(),
    "pattern": pa.int32(),
}
_R_MISSING = 1e308  # What R's writeMM gives for NA and NaN.
_NEWLINE, _SPACE, _TAB, _RETURN = b"\n \t\r"


class MatrixHeader(NamedTuple):
    dense: bool  # The format `array`: every value, column by column, and no indices.
    field: str
    shape: tuple[int, int]  # As stored.
    entries: int
    gzipped: bool


def read_header(file: RangedFile) -> MatrixHeader:
    with unzipped(file, _SAMPLE_BYTES) as stream:
        header = _header(stream)
    # Nothing else would show that the last number had lost some of its digits.
    if not header.gzipped and file.read(file.size - 1, file.size) not in b"\n\r \t":
        raise DataError("it is cut short, in the middle of a line; copy it again, or add a newline if it is whole")
    return header


def _header(stream: io.BufferedIOBase) -> MatrixHeader:
    line = stream.readline(_LONGEST_LINE).decode("utf-8-sig", "replace").strip()
    words = line.lower().split()
    if words[:2] != _BANNER or len(words) != 5:
        found = f"begins with {short(line)}" if line else "is empty"
        raise DataError(f"it {found}, not with a line such as '%%MatrixMarket matrix coordinate integer general'")
    form, field, symmetry = words[2:]
    dense = form == "array" and field != "pattern"
    if not (dense or form == "coordinate") or field not in _TYPES or symmetry != "general":
        raise DataError(f"it is a {form} {field} {symmetry} matrix; write it as coordinate, integer or real, general")
    comments = 0
    while (raw := stream.readline(_LONGEST_LINE)) and (raw.isspace() or raw.lstrip().startswith(b"%")):
        comments += max(len(raw), _SHORT_LINE)
        if comments > _LONGEST_LINE:
            raise DataError("it has over 1 MiB of comments before its line of sizes; write it again without them")
    if not raw:
        raise DataError("it is cut short before its line of sizes; copy or write it again")
    numbers = raw.split()
    if len(numbers) != (2 if dense else 3) or not all(number.isdigit() and len(number) < 19 for number in numbers):
        found = short(raw.decode(errors="replace").strip())
        raise DataError(f"it has {found} where its numbers of rows, columns and entries belong; write it again")
    rows, columns, *entries = map(int, numbers)
    count = rows * columns if dense else entries[0]
    return MatrixHeader(dense, field, (rows, columns), count, isinstance(stream, gzip.GzipFile))


class MarketMatrix(CopiedByRow):
    """`cell_axis` is 1 where the stored columns are cells, as 10x's are."""

    def __init__(self, file: RangedFile, header: MatrixHeader, cell_axis: int) -> None:
        shape = check_shape("its matrix", (header.shape[cell_axis], header.shape[1 - cell_axis]))
        super().__init__(shape, np.dtype(_TYPES[header.field].to_pandas_dtype()))
        self._file = file
        self._header = header
        self._cell_axis = cell_axis
        self.stored = header.entries
        self.storage = f"matrix market (sorted at first use), {'gzip' if header.gzipped else 'plain'}"

    def sample(self, rows: Array) -> CsrRows:
        """The first entries stand in for rows, which would take the whole pass to find."""
        for _, columns, values in self._entries(_SAMPLE_BYTES, _SAMPLE_BYTES):
            if len(values):
                return CsrRows(np.arange(len(values) + 1), columns, values)
        return CsrRows(np.zeros(2, np.int64), np.empty(0, np.int32), np.empty(0, self.dtype))

    def entries(self) -> Iterator[LooseEntries]:
        return self._entries(BLOCK_BYTES, SCAN_BYTES)

    def _entries(self, block_bytes: int, buffer_bytes: int) -> Iterator[LooseEntries]:
        count = 0
        promised = self._header.entries
        with unzipped(self._file, buffer_bytes) as stream:
            _header(stream)
            while True:
                block = stream.read(block_bytes) + stream.readline(_LONGEST_LINE)
                if len(block) == block_bytes + _LONGEST_LINE:
                    raise DataError("it has a line of over 1 MiB, where an entry belongs; it is corrupt")
                part = self._parse(block, count)
                if len(block) > _LONGEST_LINE and not len(part.values):
                    raise DataError("it has megabytes of blank lines, where entries belong; it is corrupt")
                ended = len(block) < block_bytes
                count += len(part.values)
                if count > promised:
                    raise DataError(f"it has more than the {promised:,} entries that its header gives; write it again")
                if ended and count < promised:
                    raise DataError(_too_few(count, self._header))
                yield self._inside(part)
                if ended:
                    return

    def _parse(self, block: bytes, before: int) -> LooseEntries:
        header = self._header
        types = {} if header.dense else {"row": pa.int64(), "column": pa.int64()}
        if header.field != "pattern":
            types["value"] = _TYPES[header.field]
        try:
            table = _numbers(block, types)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"it has a line that is no entry of its {header.field} matrix ({one_line(error)}); write it again"
            ) from None
        values = table["value"].to_numpy() if "value" in types else np.ones(len(table), self.dtype)
        if values.dtype.kind == "f" and (missing := values == _R_MISSING).any():
            values = np.where(missing, np.nan, values)
        if header.dense:
            indices = np.divmod(np.arange(before, before + len(values)), max(header.shape[0], 1))[::-1]
        else:
            indices = table["row"].to_numpy() - 1, table["column"].to_numpy() - 1
        return LooseEntries(indices[self._cell_axis], indices[1 - self._cell_axis], values)

    def _inside(self, part: LooseEntries) -> LooseEntries:
        for indices, size, what in ((part.rows, self.shape[0], "cell"), (part.columns, self.shape[1], "feature")):
            if len(indices) and not 0 <= indices.min() <= indices.max() < size:
                found = (indices.min() if indices.min() < 0 else indices.max()) + 1
                raise DataError(f"it has an entry for {what} {found:,}, outside 1 to {size:,}; write it again")
        return part._replace(columns=part.columns.astype(np.int32))


def _too_few(count: int, header: MatrixHeader) -> str:
    """Gzip's checksum has shown a gzipped file to be whole."""
    mend = f"put {count:,} in its header's line of sizes"
    if header.gzipped:
        cause = f"its header gives {header.entries:,} entries, but the whole file has {count:,}"
        return f"{cause}; if none was lost before it was gzipped, {mend}"
    return (
        f"it is cut short, with {count:,} of its {header.entries:,} entries; copy it again, or if it is whole, {mend}"
    )


def _numbers(lines: bytes, types: dict[str, pa.DataType]) -> pa.Table:
    text = np.empty(len(lines) + 1, np.uint8)
    text = text[: _single_spaces(np.frombuffer(lines, np.uint8), text)]
    if not len(text):
        return pa.schema(types).empty_table()
    try:
        return _read_csv(text, types)
    except pa.ArrowInvalid:
        # R and NumPy write whole numbers as 1e+05 or 3.0. The cast refuses any that is not whole, or does not fit.
        return _read_csv(text, dict.fromkeys(types, pa.float64())).cast(pa.schema(types))


def _read_csv(text: Array, types: dict[str, pa.DataType]) -> pa.Table:
    return csv.read_csv(
        pa.BufferReader(pa.py_buffer(text)),
        csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=types, null_values=[]),
    )


@kernel
def _single_spaces(text: Array, out: Array) -> int:
    """Leaves one space between a line's fields, none around them, and no empty line. Gives the new length."""
    size, waiting = 0, _NEWLINE  # What parts the last field from the next; 0 within a field.
    for byte in text:
        if byte == _NEWLINE:
            waiting = _NEWLINE
        elif (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN):
            waiting = waiting or _SPACE
        else:
            out[size] = waiting
            size += waiting != 0 and size > 0
            out[size] = byte
            size = size + 1
            waiting = 0
    out[size] = _NEWLINE
    return size + (size > 0)


SCAN_BYTES = 8 << 20
_GZIP = b"\x1f\x8b"


@contextmanager
def unzipped(file: RangedFile, buffer_bytes: int = SCAN_BYTES) -> Iterator[io.BufferedIOBase]:
    """Gzip's checksum is verified once the stream is read to its end."""
    with file.stream(min(buffer_bytes, file.size + len(_GZIP))) as stream:
        try:
            yield gzip.GzipFile(fileobj=stream) if stream.peek().startswith(_GZIP) else stream
        except EOFError:
            raise DataError("it is cut short, in the middle of its gzip stream; copy or download it again") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"its gzip stream is corrupt ({one_line(error)}); copy or download it again") from None
