"""A little JSON state that a dataset shares with its DataLoader workers, and with nobody else.

It lives in a nameless file. Workers inherit the descriptor, by fork or by spawn. Any other process that comes by a
copy of the dataset, such as a rank that `torch.multiprocessing.spawn` started, takes a copy of the state instead.
"""

import fcntl
import json
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context, reduction
from typing import Any, NamedTuple

from cellfeed._epochs import callers
from cellfeed._process import data_parallel_rank, find_rank, job_name, mesh_rank, run_token, store_address, worker_info
from cellfeed._transport import forks
from cellfeed_proto.errors import Error


class Launch(NamedTuple):
    """What the owner was doing when it started a process."""

    number: int = 0  # How many it had started before.
    prefetch_factor: int = callers.USUAL_PREFETCH
    fit: callers.Fit | None = None


class SharedState:
    _trainers_rank: tuple[int, int] | None = None  # A pickled copy may go to another rank, so it is left behind.
    _watched: tuple[int, dict[str, Any]] | None = None  # A resumed pass's number, and its DataLoader's attributes.

    def __init__(self, state: dict[str, Any], rank: tuple[int, int] | None) -> None:
        self._given_rank = rank
        self.launch = Launch()
        self._own({**state, "launches": 0})

    def _own(self, state: dict[str, Any]) -> None:
        descriptor, name = tempfile.mkstemp(prefix="cellfeed-")
        os.unlink(name)
        self._attach(descriptor, os.getpid())
        self._watched = None
        # The server tells a rank that was started again from one that moved on by this number.
        self._write({**state, "instance": int.from_bytes(os.urandom(7), "little"), "made": time.time()})

    def _attach(self, descriptor: int, owner: int) -> None:
        self._descriptor = descriptor
        self._owner = owner
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        forks.SHARED_STATES.add(self)

    def _read(self) -> dict[str, Any]:
        return json.loads(os.pread(self._descriptor, 1 << 20, 0).partition(b"\n")[0])

    def _write(self, state: dict[str, Any]) -> None:
        os.pwrite(self._descriptor, json.dumps(state).encode() + b"\n", 0)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        """The state, to read or change. Outside a worker this also looks up the rank afresh, for workers to find."""
        with forks.SHARED_STATE_LOCK:
            if self._owner != os.getpid() and worker_info() is None:
                with self._locked():
                    state = self._read()
                self._close()
                self._own(state)
            with self._locked():
                state = self._read()
                if self._owner == os.getpid():
                    state.update(rank=self._rank(), run=run_token(), store=store_address())
                    self._note_delivered(state)
                try:
                    yield state
                finally:
                    self._write(state)

    @property
    def rank_is_given(self) -> bool:
        return self._given_rank is not None

    def follow(self, trainer: Any) -> None:
        """Takes a Lightning trainer's data-parallel rank from now on, unless a rank was given."""
        if trainer is not None:
            self._trainers_rank = data_parallel_rank(trainer)

    def _rank(self) -> list[Any] | str:
        """The rank, world size and job, or why they are unknown."""
        self.follow(callers.running_trainer())
        try:
            rank, world = self._given_rank or self._trainers_rank or mesh_rank() or find_rank()
        except Error as error:
            return str(error)
        return [rank, world, job_name(rank, world)]

    def count_launch(self) -> None:
        if worker_info() is None:
            with self.edit() as state:
                state["launches"] += 1
                loader = callers.starting_loader()
                prefetch_factor = loader.get("_prefetch_factor") or callers.USUAL_PREFETCH
                self.launch = Launch(state["launches"], prefetch_factor, callers.running_fit())
                if state.get("loaded") and self._can_count_on(loader):
                    self._watched = state.get("begun", 0) + 1, loader

    def _can_count_on(self, loader: dict[str, Any]) -> bool:
        """Whether it yields this dataset's batches one for one, and this process acts again before the next pass."""
        position = getattr(loader.get("_dataset"), "_position", None)
        is_mine = getattr(position, "_shared", None) is self
        return is_mine and not (loader.get("_persistent_workers") or loader.get("_auto_collation"))

    def _note_delivered(self, state: dict[str, Any]) -> None:
        """Workers that make all of a short pass ahead cannot tell a peek from the whole. Their DataLoader can."""
        if self._watched is not None:
            number, loader = self._watched
            state["delivered"] = [number, loader.get("_num_yielded")]
            if state.get("begun", 0) > number:
                self._watched = None

    def __getstate__(self) -> dict[str, Any]:
        if context.get_spawning_popen() is None:
            with self.edit() as state:
                return {"rank": self._given_rank, "state": state}
        self.count_launch()
        handle = reduction.DupFd(self._descriptor)
        return {"rank": self._given_rank, "shared": (handle, self._owner, self.launch)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._given_rank = saved["rank"]
        self.launch = Launch()
        if "state" in saved:
            self._own(saved["state"])
        else:
            handle, owner, self.launch = saved["shared"]
            self._attach(handle.detach(), owner)
