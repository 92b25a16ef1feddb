"""Records of bytes, one for each row: the form in which the store takes and gives all data."""

from typing import NamedTuple

from cellfeed_proto.native import Array


class Records(NamedTuple):
    """Record i is `data[offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    data: Array
    totals: Array | None = None  # For packed rows: each one's sum.

    def part(self, start: int, stop: int) -> "Records":
        """Without a copy, so its offsets may not start at 0."""
        return Records(
            self.offsets[start : stop + 1], self.data, None if self.totals is None else self.totals[start:stop]
        )
