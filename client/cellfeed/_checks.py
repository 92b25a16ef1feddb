"""Checks on arguments, with one style of message."""

import math
import numbers
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cellfeed_proto import findings
from cellfeed_proto.errors import Error, Warning, nearest, short
from cellfeed_proto.findings import Finding

_PACKAGE = os.path.dirname(__file__) + os.sep


def whole(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or bool(getattr(value, "shape", ())):
        raise Error(f"{name}={short(value)} is not a whole number; give one of {least:,} or more")
    if value < least:
        raise Error(f"{name}={value} is too small; give {least:,} or more")
    if value > most:
        raise Error(f"{name}={value} is past the limit of {most:,}; give less")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not least <= float(value) < math.inf:
        bound = f" of {least:g} or more" if least > -math.inf else ""
        raise Error(f"{name}={short(value)} is wrong; give a finite number{bound}")
    return float(value)


def share(name: str, value: Any) -> float:
    if number(name, value, 0) > 1:
        raise Error(f"{name}={value} is too large; give a share from 0 to 1")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or value not in (True, False):
        raise Error(f"{name}={short(value)} is wrong; give True or False")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or value != value.encode(errors="replace").decode():
        raise Error(f"{name}={short(value)} is not text; give a string")
    return str(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"{name}={short(value)} is unknown; {nearest(str(value), choices)}")
    return value


def items(name: str, value: Any) -> tuple[Any, ...]:
    """A list of things, where one thing stands for a list of one."""
    if value is None:
        return ()
    if isinstance(value, Mapping | set | frozenset):
        raise Error(f"{name} is a {type(value).__name__}, whose order may differ between ranks; give a list")
    for convert in ("to_pylist", "tolist"):
        if hasattr(value, convert):
            return items(name, getattr(value, convert)())
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def texts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(text(f"an entry of {name}", item) for item in items(name, value))


def scalar(value: Any) -> Any:
    """A NumPy scalar as the Python one."""
    return value.item() if hasattr(value, "item") else value


def settle(options: object, **values: Any) -> None:
    """Stores checked values on a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(options, name, value)


def allowed(allow: Any) -> tuple[str, ...]:
    """The argument `allow`. Its order means nothing, so it may be a set."""
    codes = texts("allow", list(allow) if isinstance(allow, set | frozenset) else allow)
    findings.check_codes(codes)
    return tuple(sorted(set(codes)))


def judge(found: Iterable[Finding], allow: Collection[str] = (), dataset: str | None = None) -> None:
    """Raises one error for all of the refusals that are not allowed. With none, it warns of the advice."""
    left = findings.gathered(found, allow)
    findings.refuse(left, dataset=dataset)
    for finding in left:
        warn(str(finding) if dataset is None else f"dataset {dataset!r}: {finding}")


def warn(message: str) -> None:
    """A warning that points at the caller's own line."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level = level + 1
    warnings.warn(f"cellfeed: {message}", Warning, stacklevel=level)
