"""Errors. Each takes one string, so that it survives the trip out of a DataLoader worker."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class Error(Exception):
    """Any failure of cellfeed's. The message names the dataset or file, the bad value and the remedy."""

    __module__ = "cellfeed"


class Warning(UserWarning):
    """Any warning of cellfeed's: a result may not be what was meant."""

    __module__ = "cellfeed"


class NotFound(Error):
    """No dataset has that name."""


class DataError(Error):
    """A source is damaged, or is no longer what it was."""


class Denied(Error):
    """The caller's token does not cover the request."""


class Exhausted(Error):
    """The request is past a limit, or the server has no room for it."""


class Unavailable(Error):
    """A fault that may pass, such as storage that is busy. The client asks again for as long as `retry_for` allows."""


class StorageFault(Unavailable):
    """The server is up, and cannot read a source for now."""


def short(value: object, limit: int = 80) -> str:
    """`repr`, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def some(values: Iterable[object], limit: int = 5) -> str:
    """The first few values, and how many more there are."""
    items = list(values)
    shown = ", ".join(short(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def guess(name: str, known: Iterable[str]) -> str:
    """A remedy for a misspelt name, or "" if no known one is close."""
    folded = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower()[:200], list(folded)[:100_000], n=3, cutoff=0.6)
    return f"did you mean {' or '.join(short(folded[match]) for match in close)}?" if close else ""


def nearest(name: str, known: Iterable[str]) -> str:
    """A remedy for an unknown name: the nearest known ones, or else a list of them."""
    names = list(known)
    return guess(name, names) or (f"choose from {some(names, 12)}" if names else "there are none")


def one_line(error: BaseException) -> str:
    """Another library's error, as one bounded line."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {module} ({one_line(error)}); install the extra: cellfeed[{extra}]") from None
