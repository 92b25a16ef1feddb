"""All long work has an owner: whoever waits for it. It ends once they have gone, and owners take turns at it.

The owner goes with the thread, so that a reader deep in a source can look at it. `carried` takes it to another thread.
"""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import NamedTuple, TypeVar

POLL_SECONDS = 0.1  # How often work that waits looks whether its owner has gone.
Result = TypeVar("Result")


class Cancelled(BaseException):
    """Whoever asked has gone. It is no Exception, so that nothing takes it for a fault of a source."""


class Lane(NamedTuple):
    """Work in one lane never waits for all of another's."""

    dataset: str = ""
    host: str = ""  # Of the sources that it reads. Empty for local ones.


class Owner(NamedTuple):
    has_gone: Callable[[], bool]
    lane: Lane
    identity: object  # Equal for all the work of one caller.


_NOBODY = Owner(lambda: False, Lane(), None)
_owner = ContextVar("owner", default=_NOBODY)


@contextmanager
def _working_for(owner: Owner) -> Iterator[None]:
    before = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(before)


def owned(stop: threading.Event, lane: Lane, function: Callable[[], Result]) -> Result:
    """Calls `function` for someone who sets `stop` when they leave."""
    with _working_for(Owner(stop.is_set, lane, stop)):
        check()
        return function()


def carried(function: Callable[[], Result]) -> Callable[[], Result]:
    """For one call in another thread, with this one's owner."""
    return partial(copy_context().run, function)


def lane() -> Lane:
    return _owner.get().lane


def check() -> None:
    if _owner.get().has_gone():
        raise Cancelled


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check()
        time.sleep(min(left, POLL_SECONDS))


def forget_frames(error: BaseException | None) -> None:
    """Frees what the failed calls held. An error is often kept, or in a cycle, long after it was raised."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class SharedWork:
    """A lock, whose holder works for all who wait at it. So the work goes on until the last of them has gone."""

    __slots__ = ("_lock", "_owners")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: list[Owner] = []

    def __reduce__(self) -> tuple[type["SharedWork"], tuple[()]]:
        return SharedWork, ()

    def run(self, function: Callable[[], None]) -> None:
        """`function` should do nothing if an earlier holder has done it. If it fails, what it held is freed at once."""
        owner = _owner.get()
        self._owners.append(owner)
        try:
            while not self._lock.acquire(timeout=POLL_SECONDS):
                check()
            try:
                with _working_for(owner._replace(has_gone=self._all_have_gone)):
                    function()
            except BaseException as error:
                forget_frames(error)
                raise
            finally:
                self._lock.release()
        finally:
            self._owners.remove(owner)

    def _all_have_gone(self) -> bool:
        return all(owner.has_gone() for owner in list(self._owners))


class Turn:
    def __init__(self, size: int) -> None:
        self.owner = _owner.get()
        self.size = size


class Turns:
    """Lets `at_once` things run. The lane with the fewest goes next; within it, the owner with the fewest.

    A lane that has nothing running may always start. `spare` more places are for owners that have nothing running.
    """

    def __init__(self, at_once: int, spare: int = 0) -> None:
        self.at_once = at_once
        self._spare = spare
        self._changed = threading.Condition()
        self._waiting: list[Turn] = []
        self._running: list[Turn] = []

    @contextmanager
    def take(
        self, size: int = 0, admits: Callable[[int], bool] = lambda others: True, check: Callable[[], None] = check
    ) -> Iterator[None]:
        """`admits` is asked last, and is given the sum of the sizes that are running. It may raise."""
        turn = Turn(size)
        with self._changed:
            self._waiting.append(turn)
            try:
                while not (self._is_due(turn) and admits(sum(other.size for other in self._running))):
                    check()
                    self._changed.wait(POLL_SECONDS)
                self._running.append(turn)
            finally:
                self._waiting.remove(turn)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(turn)
                self._changed.notify_all()

    def _running_beside(self, turn: Turn) -> tuple[int, int]:
        """In its lane, and for its owner."""
        in_lane = [other.owner for other in self._running if other.owner.lane == turn.owner.lane]
        return len(in_lane), sum(other.identity is turn.owner.identity for other in in_lane)

    def _has_a_place(self, turn: Turn) -> bool:
        in_lane, own = self._running_beside(turn)
        return not in_lane or len(self._running) < self.at_once + (0 if own else self._spare)

    def _is_due(self, turn: Turn) -> bool:
        return min(filter(self._has_a_place, self._waiting), key=self._running_beside, default=None) is turn


# At reading a source whole, which takes memory outside the budget. The server sets their number.
PASSES = Turns(2, spare=2)
