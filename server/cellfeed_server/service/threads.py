"""A thread for each call and each piece of long work, and waiting with heartbeats."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

from cellfeed_proto.channel import HEARTBEAT_SECONDS

Result = TypeVar("Result")


class ThreadPerTask(Executor):
    """No task queues behind another. The standard pool would keep its busiest moment's threads for good."""

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> "Future[Result]":
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        # Only the list holds the future, so that a failure's traceback makes no cycle with it.
        threading.Thread(target=_run, args=([future], function, arguments, keywords), name="task", daemon=True).start()
        return future


def _run(future: "list[Future[Any]]", function: Callable[..., Any], arguments: Any, keywords: Any) -> None:
    try:
        result = function(*arguments, **keywords)
    except BaseException as error:
        future.pop().set_exception(error)
    else:
        future.pop().set_result(result)


THREADS = ThreadPerTask()


def with_heartbeats(work: Callable[[], Result], heartbeat: Callable[[], bytes]) -> Generator[bytes, None, Result]:
    """Runs `work` in another thread, and yields a heartbeat each second until it is done."""
    future = THREADS.submit(work)
    try:
        while wait([future], HEARTBEAT_SECONDS).not_done:
            yield heartbeat()
        return future.result()
    finally:
        del future  # It holds any failure, whose traceback holds this frame.
