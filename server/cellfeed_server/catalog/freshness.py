"""When a dataset's sources are checked, so that no cache goes on serving one that has changed."""

import math
import threading
import time
from functools import partial

from cellfeed_proto.errors import Error
from cellfeed_server.catalog.record import SourceRecord
from cellfeed_server.config.options import is_url
from cellfeed_server.naming import naming
from cellfeed_server.sources.storage.files import trusted_for
from cellfeed_server.work import in_order

MANY_SOURCES = 1_000  # From here on, a pass over them is work that a job would notice.
WHILE_STREAMING = 30.0  # Seconds between checks.
_QUICK, _QUICK_FOR_MANY = 0.5, 0.05  # Seconds. A check that takes no longer is made for every call.
_URLS_AT_ONCE = 64


class SourceChecks:
    """Every check is of all the sources. Any thread may ask, and those that ask together share one."""

    def __init__(self, records: dict[str, SourceRecord], just_opened: bool) -> None:
        """`records` is by id."""
        self._records = records
        self._lock = threading.Lock()
        self._quick = _QUICK if len(records) < MANY_SOURCES else _QUICK_FOR_MANY
        self._began = -math.inf
        self._failure: Error | None = None
        self._trusted_until = -math.inf
        if just_opened and sum(is_url(record.spec.path) for record in records.values()) >= MANY_SOURCES:
            self._trusted_until = time.monotonic() + WHILE_STREAMING

    def check(self, streaming: bool) -> None:
        """Raises if a source has changed. A stream that is under way makes do with a recent answer."""
        asked = time.monotonic()
        if streaming and self._failure is None and asked < self._began + WHILE_STREAMING:
            return
        with self._lock:
            if self._began < asked and self._trusted_until < asked:
                self._check_all()
            if self._failure is not None:
                raise type(self._failure)(str(self._failure))

    def _check_all(self) -> None:
        began = time.monotonic()
        steps = (
            (is_url(record.spec.path), partial(_check, name, record))
            for name, record in self._records.items()
            if record.watch is None or not record.watch.is_untouched()
        )
        try:
            list(in_order(steps, _URLS_AT_ONCE))
        except Error as error:
            self._failure = type(error)(str(error))  # Without its traceback, which holds the caller's memory.
        else:
            self._failure = None
            if (took := time.monotonic() - began) > self._quick:
                self._trusted_until = time.monotonic() + trusted_for(took)
        self._began = began


def _check(name: str, record: SourceRecord) -> None:
    with naming(name):
        record.check()
