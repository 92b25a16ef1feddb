"""A step for each source, in order. Those for URLs spend their time waiting, so several run at once."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_AT_ONCE = 8
Result = TypeVar("Result")


def in_order(
    steps: Iterable[tuple[bool, Callable[[], Result]]], at_once: int = _AT_ONCE
) -> Generator[Result, None, None]:
    """Each step comes with whether it waits on a network. The others run in the caller's thread, at their turn."""
    pool, pending = ThreadPoolExecutor(at_once, "ahead"), deque[Callable[[], Result]]()
    try:
        for waits, step in steps:
            pending.append(pool.submit(step).result if waits else step)
            while len(pending) > (at_once if waits else 0):
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
