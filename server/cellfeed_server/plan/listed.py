"""The order that a caller gives as it goes."""

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.native import Array
from cellfeed_server.plan import Plan


class ListedPlan(Plan):
    """It knows only the latest list. `order` is the query's own plan, which gives the cells their controls."""

    length = limits.EPOCH_LENGTH

    def __init__(self, order: Plan) -> None:
        self._order = order
        self._latest: tuple[int, Array] = 0, np.empty(0, np.int64)

    def give(self, start: int, rows: Array) -> None:
        self._latest = start, rows

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        first, rows = self._latest
        return self._order.listed(epoch, rows[start - first : stop - first])
