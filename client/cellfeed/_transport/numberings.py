"""The numberings under which this process was given row numbers. A server refuses `rows=` if one no longer holds."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

_ALIVE: "WeakValueDictionary[int, Numbering]" = WeakValueDictionary()
_LATEST: dict[tuple[str, str], "Numbering"] = {}  # By address and dataset.


class Numbering:
    """It counts for as long as somebody holds it, or until another is handed out for that server and dataset."""

    def __init__(self, address: str | Sequence[str], dataset: str, value: str) -> None:
        self.addresses = _addresses(address)
        self.dataset = dataset
        self.value = value
        _ALIVE[id(self)] = self
        for each in self.addresses:
            _LATEST[each, dataset] = self

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A dataset that is sent to another process hands out its rows there."""
        vars(self).update(fields)
        _ALIVE[id(self)] = self


def handed_out(address: str | Sequence[str], dataset: str) -> list[str]:
    """`dataset` is "" for a server's only one."""
    servers = _addresses(address)
    return sorted({one.value for one in _alive() if one.addresses & servers and dataset in ("", one.dataset)})


def forget(address: str) -> None:
    """For a port that the system has given to another server."""
    for one in _alive():
        one.addresses.discard(address)


def _alive() -> list[Numbering]:
    """Other threads may add some meanwhile, so this goes through a copy."""
    return [one for reference in _ALIVE.valuerefs() if (one := reference()) is not None]


def _addresses(address: str | Sequence[str]) -> set[str]:
    return {address} if isinstance(address, str) else set(address)
