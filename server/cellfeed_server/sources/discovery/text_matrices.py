"""Tells a matrix of cells that was saved as text from the other tables that lie beside data."""

import re
from collections import Counter
from typing import IO

_MOST_BYTES = 4 << 20
_HEADING_BYTES = 16 << 20
_MOST_LINES = 200  # In the order of the genome, the first genes are seldom expressed.
_MOST_NARROW_LINES = 3
_MOST_FIELDS = 1_000  # Of a line, that are looked at.
_FEWEST_FIELDS = 100
_FEWEST_BARCODES = 20  # A heading of barcodes shows that the columns are cells, so fewer will do.
_BARCODE = re.compile(rb"[ACGT]{12}")
_NUMBER = re.compile(rb"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_AS_SPACES = bytes.maketrans(b',;"', b"   ")


def names_in_matrix(stream: IO[bytes], named_as_one: bool) -> tuple[list[str], list[str]] | None:
    """The names of its first columns and of its first rows. None if it is no matrix of cells."""
    while (line := stream.readline(_HEADING_BYTES)).startswith(b"#"):
        pass
    heading = _fields(line)
    has_barcodes = sum(1 for field in heading if _BARCODE.search(field)) >= _FEWEST_BARCODES
    rows = _wide_rows(stream, _FEWEST_BARCODES if has_barcodes else _FEWEST_FIELDS)
    if not _are_expression(Counter(field for row in rows for field in row[1:]), named_as_one):
        return None
    return [name.decode(errors="replace") for name in heading], [row[0].decode(errors="replace") for row in rows]


def _fields(line: bytes) -> list[bytes]:
    return line.translate(_AS_SPACES).split(maxsplit=_MOST_FIELDS)[:_MOST_FIELDS]


def _wide_rows(stream: IO[bytes], width: int) -> list[list[bytes]]:
    rows = []
    left = _MOST_BYTES
    for number in range(1, _MOST_LINES + 1):
        line = stream.readline(left)
        left -= len(line)
        if len(fields := _fields(line)) >= width:
            rows.append(fields)
        if not line or number - len(rows) >= _MOST_NARROW_LINES:
            break
    return rows


def _are_expression(fields: Counter[bytes], named_as_one: bool) -> bool:
    """Embeddings have negative values, scores have few zeros, and flags and probabilities end at 1."""
    values = Counter[float]()
    for field, times in fields.items():
        if _NUMBER.fullmatch(field):
            values[float(field)] += times
    if values.total() <= 0.9 * fields.total() or min(values) < 0:
        return False
    if max(values) <= 1 and not named_as_one:
        return False
    fewest_zeros = 0.1 if all(value.is_integer() for value in values) else 0.5
    return values[0] > fewest_zeros * values.total()
