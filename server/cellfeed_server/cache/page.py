"""A page: a run of records, one for each row, in one buffer."""

import numpy as np

from cellfeed_proto.native import Array, address


class Page:
    """The buffer holds `n + 1` int64 offsets, counted from its own start, and then the records. It never changes."""

    __slots__ = ("address", "buffer", "offsets")

    def __init__(self, offsets: Array, data: Array) -> None:
        """Copies the records that `offsets` mark in `data`."""
        head = 8 * len(offsets)
        self.buffer = np.empty(head + int(offsets[-1] - offsets[0]), np.uint8)
        self.offsets = self.buffer[:head].view(np.int64)
        np.add(offsets, head - offsets[0], out=self.offsets)
        self.buffer[head:] = data[offsets[0] : offsets[-1]]
        self.address = address(self.buffer)
