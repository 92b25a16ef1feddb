"""What a harmonising option found, for `inspect` and `describe`."""

from typing import NamedTuple

import pyarrow as pa

_EXAMPLES = 100


class Match(NamedTuple):
    option: str
    of: str
    matched: int
    total: int
    unmatched: list[str]  # The first few.


def match_of(option: str, of: str, total: int, unmatched: pa.Array | list[str]) -> Match:
    first = unmatched[:_EXAMPLES]
    return Match(option, of, total - len(unmatched), total, first if isinstance(first, list) else first.to_pylist())
