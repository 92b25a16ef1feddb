"""A page: a run of records, one for each row, in one buffer."""

import numpy as np

from cellfeed_proto.native import Array, at, copy, kernel, start_of


class Page:
    """The buffer holds `n + 1` int64 offsets, counted from its own start, and then the records. It never changes."""

    __slots__ = ("address", "buffer", "offsets")

    def __init__(self, offsets: Array, data: Array) -> None:
        """Copies the records that `offsets` mark in `data`."""
        self.buffer = np.empty(8 * len(offsets) + offsets.item(-1) - offsets.item(0), np.uint8)
        self.address = _lay_out(offsets, data, self.buffer)
        self.offsets = np.ndarray(len(offsets), np.int64, self.buffer)


@kernel
def _lay_out(offsets: Array, data: Array, buffer: Array) -> int:
    head, start = 8 * len(offsets), start_of(buffer)
    for i in range(len(offsets)):
        at(start, np.int64)[i] = offsets[i] - offsets[0] + head
    copy(start + head, start_of(data) + offsets[0], len(buffer) - head)
    return start
