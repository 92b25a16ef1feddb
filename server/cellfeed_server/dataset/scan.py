"""One pass over a matrix's packed rows, by way of the caches, with the rows divided among threads."""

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
from cellfeed_server.store.pinned import PinnedRows
from cellfeed_server.store.records import Records
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track
from cellfeed_server.work import Work

WORKERS = min(CORES, 64)


class ScannedRows(NamedTuple):
    """Some of a worker's rows."""

    rows: Array
    records: Records
    edges: Array  # The address of each row's record, and of the last one's end.
    owners: Array  # For each row, the number that the reducer's `owners` gave it.


Take = Callable[[int, ScannedRows], bool]  # Takes a worker's number and some of its rows. False if one is malformed.


class Reducer(NamedTuple):
    """Rows with one owner go to one worker, in order. So a worker may add to what belongs to its rows' owners."""

    take: Take
    owners: Callable[[Array], Array] = lambda rows: rows // 64
    needs_totals: bool = True


def scan(store: Store, track: Track, slabs: Iterable[Array], n_rows: int, reducer: Reducer, work: Work) -> None:
    """`slabs` hold `n_rows` ascending rows in all. Each worker gathers its own, while the next ones are read."""

    def reduce(number: int, pinned: PinnedRows, owners: Array) -> None:
        slots = np.flatnonzero(owners % WORKERS == number)
        for records in store.pieces(pinned, slots, work.stop):
            own = slots[: len(records.offsets) - 1]
            slots = slots[len(own) :]
            piece = ScannedRows(pinned.rows[own], records, records.offsets + address(records.data), owners[own])
            if not reducer.take(number, piece):
                raise DataError("a cached row is malformed; restart the server, and empty its cache folder")

    running: list[Future[None]] = []
    done = 0
    with ExitStack() as stack:
        stack.enter_context(store.using(track))
        workers = [stack.enter_context(ThreadPoolExecutor(1, "scan")) for _ in range(WORKERS)]
        for rows in slabs:
            for pinned in store.pin_in_steps(track, rows, work.stop, reducer.needs_totals):
                owners = reducer.owners(pinned.rows)
                earlier = running
                running = [worker.submit(reduce, number, pinned, owners) for number, worker in enumerate(workers)]
                del pinned  # Its room is free once the workers have done.
                for future in earlier:
                    future.result()
                work.advance(done, n_rows)  # Up to the step that has just begun.
                done += len(owners)
        for future in running:
            future.result()
        work.advance(done, n_rows)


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
