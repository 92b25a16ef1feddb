"""One pass over packed rows on several threads. Each thread is a lane, which sees every piece in order."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, address, kernel, ptr
from cellfeed_proto.rowcodec.decoder import decode_row, decode_scratch, divide_scratch
from cellfeed_proto.rowcodec.forms import carrier, count
from cellfeed_proto.scheduling import CORES
from cellfeed_server.store.records import Records

LANES = min(CORES, 8)  # One thread gathers the pieces, and cannot feed more.
_PIECES_AHEAD = 4
Item = TypeVar("Item")


class RowRoom(NamedTuple):
    """A lane's room for one unpacked row."""

    columns: Array
    values: Array
    scratch: Array


def row_room(width: int, dtype: Any) -> RowRoom:
    return RowRoom(np.empty(width, np.int32), np.empty(width, carrier(dtype)), decode_scratch(width))


def row_edges(records: Records) -> Array:
    """The address of each row, and of the last one's end. The caller keeps `records` alive."""
    return records.offsets + address(records.data)


@kernel
def unpack_row(start: int, stop: int, room: RowRoom) -> int:
    """The number of entries; negative if the row is malformed."""
    n, columns, values = count(start, stop - start), ptr(room.columns, 0), ptr(room.values, 0)
    if n <= 0:
        return n
    scratch = divide_scratch(room.scratch)
    return (
        n if decode_row(start, stop - start, values, len(room.columns), columns, values, scratch, None, None)[0] else -1
    )


def run_lanes(pieces: Iterable[Item], visit: Callable[[int, Item], bool]) -> None:
    """`visit` takes a lane's number and a piece, and is false if it met a malformed row."""
    running: deque[Future[bool]] = deque()

    def finish(leave: int) -> None:
        while len(running) > leave:
            if not running.popleft().result():
                raise DataError("a cached row is malformed; restart the server, and empty its cache folder")

    with ExitStack() as stack:
        lanes = [stack.enter_context(ThreadPoolExecutor(1, "sum")) for _ in range(LANES)]
        for piece in pieces:
            running.extend(lane.submit(visit, number, piece) for number, lane in enumerate(lanes))
            finish(_PIECES_AHEAD * LANES)
        finish(0)
