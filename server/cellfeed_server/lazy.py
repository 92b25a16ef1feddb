"""A `cached_property` that one object may wait in. Before Python 3.12, the standard one has one lock for them all."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from cellfeed_server.owners import SharedWork

Value = TypeVar("Value")


class cached_property(Generic[Value]):
    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make
        self._name = make.__name__
        self.__doc__ = make.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "cached_property[Value]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        own = vars(instance)

        def make_once() -> None:
            if self._name not in own:
                own[self._name] = self._make(instance)

        own.setdefault(f"making {self._name}", SharedWork()).run(make_once)
        own.pop(f"making {self._name}", None)
        return own[self._name]
