"""Results that are dear to compute, kept while they fit."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)


class Memo:
    """Least recently used first out. Callers that want one key at the same time compute it once."""

    def __init__(self, most_bytes: int, most_entries: int = 64) -> None:
        self._most_bytes, self._most_entries = most_bytes, most_entries
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._computing: dict[Hashable, threading.Event] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        while True:
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return self._values[key][0]
                if (other := self._computing.get(key)) is None:
                    self._computing[key] = threading.Event()
                    break
            other.wait()
        try:
            value = compute()
            with self._lock:
                self._values[key] = value, value.nbytes
                while len(self._values) > 1 and (
                    len(self._values) > self._most_entries
                    or sum(size for _, size in self._values.values()) > self._most_bytes
                ):
                    self._values.popitem(last=False)
            return value
        finally:
            with self._lock:
                self._computing.pop(key).set()
