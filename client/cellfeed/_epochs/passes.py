"""One pass over a dataset."""

import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from cellfeed import _checks as check
from cellfeed._batch.assembler import Assembler, Batch
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.layouts import Layout
from cellfeed._connection import Connection
from cellfeed._epochs.position import Cursor
from cellfeed._epochs.shared import worker_info
from cellfeed._transport.prefetch import Prefetch
from cellfeed._transport.receiver import Receiver
from cellfeed._transport.rows import FrameReader
from cellfeed._transport.stats import Stats
from cellfeed_proto.deal import Deal
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb

_PREFETCH_CELLS = 1024


@dataclass
class Feed:
    """All that is needed to turn steps into batches. It can be pickled, and holds no connection."""

    name: str
    connection: Connection
    request: bytes  # A StreamRequest with the query and digests filled in.
    reader: FrameReader
    by_row: bool
    assembler: Assembler
    layout: Layout
    transform: Callable[[Batch], Any] | None
    told: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Once for each dataset, however many passes and replicas repeat it."""
        if message not in self.told:
            self.told.add(message)
            check.warn(message)

    def batches(
        self, epoch: int, deal: Deal, rank: int, steps: range, trainer: pb.StreamRequest.Trainer | None, stats: Stats
    ) -> Generator[Any, None, None]:
        if not steps:
            return
        request = pb.StreamRequest.FromString(self.request)
        request.MergeFrom(pb.StreamRequest(epoch=epoch, runs=deal.runs(rank, steps), trainer=trainer))
        self.layout.begin(worker_info() is not None)
        receiver = Receiver(self.connection, request, self.reader, self.by_row, stats)
        depth = self.connection.prefetch
        depth = min(max(_PREFETCH_CELLS // deal.batch, 2), 32) if depth is None else depth
        made = self._make(receiver, epoch, (deal.bounds(step, rank) for step in steps), stats)
        with closing(Prefetch(made, depth, receiver.cancel) if depth else made) as ready:
            for _ in steps:
                stats.waiting_since = started = time.monotonic()
                batch, _ = next(ready)
                stats.last, stats.waiting_since = time.monotonic(), None
                stats.waiting += stats.last - started
                stats.batches += 1
                stats.cells += batch["index"].shape[0]
                while receiver.warnings:
                    self.warn(receiver.warnings.popleft())
                batch = self.layout.arrive(batch)
                yield batch if self.transform is None else self.transform(batch)

    def _make(
        self, receiver: Receiver, epoch: int, bounds: Iterator[tuple[int, int]], stats: Stats
    ) -> Generator[tuple[Batch, int], None, None]:
        buffers = Buffers()
        with ExitStack() as stack:
            stack.callback(buffers.trim)
            stack.callback(receiver.close)
            for start, stop in bounds:
                rows, before, started = receiver.take(start, stop), buffers.taken, time.monotonic()
                try:
                    made = [self.assembler.batch(rows, epoch, buffers)]
                except Error as error:
                    raise type(error)(f"dataset {self.name!r}: {error}") from None
                stats.unpacking += time.monotonic() - started
                yield made.pop(), buffers.taken - before


class PassIterator:
    """Opens nothing and moves nothing before its first `next`. Dropping it ends the pass."""

    def __init__(self, cursor: Cursor, number: int, batches: Generator[Any, None, None]) -> None:
        self._cursor, self._number, self._batches = cursor, number, batches

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, Any]:
        """For StatefulDataLoader. Until this pass begins, the dataset's own state is still that of the pass before."""
        waiting = inspect.getgeneratorstate(self._batches) == inspect.GEN_CREATED and worker_info() is None
        return {"start": self._cursor.upcoming(self._number) if waiting else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """That loader starts the next epoch by itself, so a pass saved after its last batch must come back empty."""
        if worker_info() is None:
            self._cursor.resume_pass(self._number, state["start"])


def check_loader() -> bool:
    """Whether a DataLoader is asking for the iterator. It says nothing of how it will batch, so this has to look."""
    frame = sys._getframe(2)
    # Reading a frame's locals keeps them all alive, so only a fetcher's are read.
    if frame.f_code.co_name != "__init__" or "auto_collation" not in frame.f_code.co_varnames:
        return False
    if (
        frame.f_locals["auto_collation"]
        and getattr(frame.f_locals.get("collate_fn"), "__name__", "") == "default_collate"
    ):
        raise Error("this DataLoader would batch the batches again; create it with batch_size=None")
    return True


def inside_lightning_training() -> bool:
    files = [os.path.basename(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None)]
    return "fit_loop.py" in files and "evaluation_loop.py" not in files
