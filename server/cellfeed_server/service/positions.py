"""The positions that one stream has still to send."""

from collections.abc import Sequence

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb


class DuePositions:
    def __init__(self, runs: Sequence[pb.StreamRequest.Run]) -> None:
        limits.within("the number of runs", len(runs), limits.RUNS)
        self._runs = [(run.start, run.size, run.stride if run.count > 1 else run.size, run.count) for run in runs]
        self.end = 0
        for start, size, stride, count in self._runs:
            limits.within("the batch size", size, limits.BATCH_SIZE)
            if start < self.end or not size or not count or stride < size:
                raise Error("the runs of positions must be non-empty and ascending, and must not overlap")
            self.end = start + (count - 1) * stride + size
            limits.within("the last position", self.end, limits.POSITION)

    def _find(self, position: int) -> tuple[int, int, int, int, int] | None:
        """The run of the first position due at or after `position`, and that position's number within it."""
        for start, size, stride, count in self._runs:
            batch, offset = divmod(max(position - start, 0), stride)
            if (number := batch * size + min(offset, size)) < size * count:
                return start, size, stride, count, number
        return None

    def first(self, position: int) -> int | None:
        """The first position due at or after `position`."""
        if (found := self._find(position)) is None:
            return None
        start, size, stride, _, number = found
        return start + number // size * stride + number % size

    def take(self, position: int, stop: int, most: int) -> Array:
        """Up to `most` positions from `position`, which is due, and before `stop`."""
        found = self._find(position)
        assert found is not None
        start, size, stride, count, number = found
        batch, offset = divmod(stop - start, stride)
        numbers = np.arange(number, min(number + most, size * count, batch * size + min(offset, size)))
        return start + numbers if size == stride else start + numbers // size * stride + numbers % size
