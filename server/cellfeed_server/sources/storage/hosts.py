"""One policy for every host and bucket: how many requests are in flight, when to wait, and when to give up.

A request is tried again for a few seconds. After that, a trainer asks again for as long as `retry_for` allows, and a
server that is opening its sources does so through `outwaiting`. A host that names a time to wait is sent nothing until
then, and the request waits for it.
"""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cellfeed_proto.errors import StorageFault, Unavailable
from cellfeed_server import owners
from cellfeed_server.sources.storage.faults import Unreached

log = logging.getLogger("cellfeed")
Result = TypeVar("Result")
IN_FLIGHT = 64
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # Seconds before each retry.
_RETRY_SECONDS = 20
_LONGEST_WAIT = 15 * 60  # For one request, when told to wait.
_OPENING_SECONDS = 5 * 60
_UNREACHED_SECONDS = 15  # In place of that, for a host that has never answered.
_OPENING_PAUSE = 1.0
_hosts: dict[str, "Host"] = {}


def host(name: str) -> "Host":
    return _hosts.get(name) or _hosts.setdefault(name, Host(name))


class Host:
    """Any thread may call. Each has threads of its own, so that one which is down holds up no other."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.senders = ThreadPoolExecutor(IN_FLIGHT, "request")
        self._slots = threading.BoundedSemaphore(IN_FLIGHT)
        self._quiet_until = 0.0
        self._has_answered = False

    def wait_for(self, seconds: float) -> None:
        """As the host has asked."""
        if seconds <= 0:
            return
        now = time.monotonic()
        if seconds > _RETRY_SECONDS and self._quiet_until < now:
            log.warning("a host limits its requests, so they wait", extra={"host": self.name, "seconds": seconds})
        self._quiet_until = max(self._quiet_until, now + seconds)

    def ask(self, send: Callable[[], Result]) -> Result:
        """`send` makes one request. It raises Unavailable if another try may help."""
        deadline = time.monotonic() + _LONGEST_WAIT
        pauses = iter(_PAUSES)
        spent = 0.0
        while True:
            with self._slots:
                owners.check()
                self._keep_quiet(deadline)
                began = time.monotonic()
                try:
                    return self._noting_answers(send)
                except Unavailable:
                    if self._quiet_until > time.monotonic():
                        continue
                    spent += time.monotonic() - began
                    if (pause := next(pauses, None)) is None or spent > _RETRY_SECONDS:
                        raise
            owners.sleep(pause * random.uniform(0.5, 1.5))

    def _keep_quiet(self, deadline: float) -> None:
        while (left := self._quiet_until - time.monotonic()) > 0:
            if self._quiet_until > deadline:
                raise StorageFault(f"its storage is unavailable: it limits requests, for {left:,.0f} s more")
            owners.sleep(left)

    def _noting_answers(self, send: Callable[[], Result]) -> Result:
        try:
            result = send()
        except Unreached as fault:
            raise (StorageFault(str(fault)) if self._has_answered else fault) from None
        except Exception:
            self._has_answered = True
            raise
        self._has_answered = True
        return result


def outwaiting(action: Callable[[], Result]) -> Result:
    """For listing or opening a source, where no trainer asks again."""
    first_failure = None
    while True:
        try:
            return action()
        except Unavailable as fault:
            if first_failure is None:
                first_failure = time.monotonic()
                log.warning("opening waits for a fault to pass", extra={"cause": str(fault)})
            patience = _UNREACHED_SECONDS if isinstance(fault, Unreached) else _OPENING_SECONDS
            if time.monotonic() - first_failure > patience:
                raise
        owners.sleep(_OPENING_PAUSE)
