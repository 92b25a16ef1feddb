"""One pass over a matrix's packed rows, by way of the caches, with the rows divided among threads."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, address, kernel, ptr
from cellfeed_proto.rowcodec.decoder import decode_row, decode_scratch, divide_scratch
from cellfeed_proto.rowcodec.forms import carrier, count
from cellfeed_proto.scheduling import CORES
from cellfeed_server.store.records import Records
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track
from cellfeed_server.work import Work

WORKERS = min(CORES, 8)  # One thread gathers the pieces, and cannot feed more.
_PIECES_AHEAD = 4


class ScannedRows(NamedTuple):
    """Some of a scan's rows."""

    rows: Array
    records: Records
    edges: Array  # The address of each row's record, and of the last one's end.
    owners: Array  # For each row, the number that the reducer's `owners` gave it.


# Takes a worker's number, some rows, and the places of that worker's own among them. False if one is malformed.
Take = Callable[[int, ScannedRows, Array], bool]


class Reducer(NamedTuple):
    """Rows with one owner go to one worker, in order. So a worker may add to what belongs to its rows' owners."""

    take: Take
    owners: Callable[[Array], Array] = lambda rows: rows // 64
    needs_totals: bool = True


def scan(store: Store, track: Track, slabs: Iterable[Array], n_rows: int, reducer: Reducer, work: Work) -> None:
    """`slabs` hold `n_rows` ascending rows in all."""
    running: deque[Future[bool]] = deque()

    def finish(leave: int) -> None:
        while len(running) > leave:
            if not running.popleft().result():
                raise DataError("a cached row is malformed; restart the server, and empty its cache folder")

    done = 0
    with ExitStack() as stack:
        stack.enter_context(store.using(track))
        workers = [stack.enter_context(ThreadPoolExecutor(1, "scan")) for _ in range(WORKERS)]
        for rows in slabs:
            owners = reducer.owners(rows)
            start = 0
            for records in store.scan(track, rows, work.stop, reducer.needs_totals):
                own = slice(start, start + len(records.offsets) - 1)
                piece = ScannedRows(rows[own], records, records.offsets + address(records.data), owners[own])
                for number, worker in enumerate(workers):
                    if len(places := np.flatnonzero(piece.owners % WORKERS == number)):
                        running.append(worker.submit(reducer.take, number, piece, places))
                finish(_PIECES_AHEAD * WORKERS)
                start = own.stop
                done += len(piece.rows)
                work.advance(done, n_rows)
        finish(0)


class RowRoom(NamedTuple):
    """A worker's room for one unpacked row."""

    columns: Array
    values: Array
    scratch: Array


def row_room(width: int, dtype: Any) -> RowRoom:
    return RowRoom(np.empty(width, np.int32), np.empty(width, carrier(dtype)), decode_scratch(width))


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
