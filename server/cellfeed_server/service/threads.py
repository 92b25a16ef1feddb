"""Blocking work, awaited from the event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from cellfeed_proto.channel import HEARTBEAT_SECONDS

Result = TypeVar("Result")


def in_thread(function: Callable[[], Result]) -> "asyncio.Future[Result]":
    """Runs long work in a thread of its own, so that it never queues behind another caller's."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="work", daemon=True).start()
    return quiet(asyncio.wrap_future(future))


def quiet(future: "asyncio.Future[Result]") -> "asyncio.Future[Result]":
    """Keeps a failure out of the log when whoever waited for it has gone."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


async def beating(future: "asyncio.Future[Result]", beat: Callable[[], Awaitable[Any]]) -> Result:
    """Waits for a future, with a heartbeat. Cancelling the wait leaves the future alone."""
    while not future.done():
        done, _ = await asyncio.wait([future], timeout=HEARTBEAT_SECONDS)
        if not done:
            await beat()
    return future.result()
