"""What a kernel's machine code depends on, as digests that are the same in every process and at every path.

A kernel's machine code holds a copy of every kernel that it calls, and the value of every constant that they name.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

_SHARED_PACKAGE = __name__.partition(".")[0]
# A module with any of these words is kernel source. This module is too, so a change of key starts a new generation.
_MARKS = (b"@kernel", b"@brief_kernel", b"numba.extending", b"llvmlite", b"ExternalFunction")


def package_of(function: Any) -> str:
    return function.__module__.partition(".")[0]


def folder_of(package: str) -> Path:
    return Path(sys.modules[package].__path__[0])


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _source_digest(package: str) -> str:
    texts = (path.read_bytes() for path in folder_of(package).rglob("[!.]*.py"))
    return _digest(sorted(hashlib.sha256(text).digest() for text in texts if any(mark in text for mark in _MARKS)))


def generation_key(package: str, processor: Any) -> str:
    """Of all the kernel source that a package can call, the compiler and the processor."""
    versions = numba.__version__, llvmlite.__version__, np.__version__, sys.version_info[:3]
    settings = numba.config.BOUNDSCHECK, numba.config.OPT
    return _digest(_source_digest(package), _source_digest(_SHARED_PACKAGE), versions, settings, processor)


def entry_key(function: FunctionType, signature: Any) -> str:
    """Of one signature, and of the code and constants that the kernel reaches, as this process has loaded them.

    That covers what the source's digest cannot: a constant from a module with no kernel, and a process that was
    already running when its files were replaced.
    """
    packages, reached, parts = {package_of(function), _SHARED_PACKAGE}, [function], []
    for current in reached:
        parts.append((current.__module__, current.__qualname__, _describe((current.__code__, current.__defaults__))))
        for value in _named_values(current):
            callee = inspect.unwrap(value) if callable(value) else None
            if isinstance(callee, FunctionType) and package_of(callee) in packages and callee not in reached:
                reached.append(callee)
            if (description := _describe(value)) is not None:
                parts.append(description)
    return _digest(parts, _describe(signature))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named_values(function: FunctionType) -> Iterator[Any]:
    """The globals that a function may name, directly or through modules, and its closure."""
    names, modules = sorted(set(_names(function.__code__))), [sys.modules[function.__module__]]
    for module in modules:
        for value in map(vars(module).get, names):
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
            elif value is not None:
                yield value
    yield from (cell.cell_contents for cell in function.__closure__ or ())


def _describe(value: Any) -> Any:
    """Plain data that tells one constant, type or code object from another. None for anything else."""
    match value:
        case int() | float() | complex() | str() | bytes() | np.generic() | np.dtype():
            return type(value).__name__, repr(value)
        case np.ndarray():
            return value.dtype, value.shape, value.tobytes()
        case tuple():
            return _describe(type(value)), [_describe(item) for item in value]
        case CodeType():
            return value.co_code, value.co_names, _describe(value.co_consts)
        case type():
            return value.__module__, value.__qualname__, getattr(value, "_fields", None)
        case numba.types.BaseTuple():  # A named tuple's type prints without its fields.
            return str(value), _describe(getattr(value, "instance_class", None)), _describe(tuple(value))
        case numba.types.Type():
            return str(value)
    return None
