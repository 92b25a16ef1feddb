"""Keeps kernels' machine code on disk. Whatever goes wrong here costs only a compilation.

numba's own cache notices an edit only to a kernel's own file, shares an index between processes with no lock, and
lets disk errors end the run. Here a folder holds one generation of a package's kernels, and a file holds one
signature of one kernel, behind a checksum. Files appear by renaming, and no index lists them, so nothing is locked.

A kernel's machine code holds a copy of every kernel that it calls, and the value of every constant that they name.
Its keys are digests of all that, and are the same in every process and at every path.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import logging
import os
import pickle
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

_ROOT_NAME = "cellfeed-kernels"
# Other installs and other processors may share the folder, so a generation is deleted only if it is past both limits.
_KEPT_GENERATIONS = 12
_KEPT_SECONDS = 2 * 24 * 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size

KERNELS: set[Any] = set()  # Every dispatcher that is cellfeed's, and not the user's own.
_log = logging.getLogger(__name__)
_SHARED_PACKAGE = __name__.partition(".")[0]
# A module with any of these words is kernel source. This module is too, so a change of key starts a new generation.
_MARKS = (b"@kernel", b"@brief_kernel", b"numba.extending", b"llvmlite", b"ExternalFunction")


def attach(dispatcher: Any, form: str) -> None:
    """Has a numba dispatcher use this cache, unless numba's private hooks are not as expected.

    `form` tells apart the dispatchers of one function.
    """
    KERNELS.add(dispatcher)
    with _optional("use"):
        hooks = dispatcher._cache
        function = dispatcher.py_func
        inspect.signature(hooks.load_overload).bind("signature", "context")
        inspect.signature(hooks.save_overload).bind("signature", "compiled")
        _keep_symbols_apart()
        hooks.load_overload = functools.partial(_load, function, form)
        hooks.save_overload = functools.partial(_save, function, form)


def start_runtime() -> None:
    """All that cached kernels need. numba's own cache also imports all that a compilation may, which takes far longer.

    Only `hash` needs more, for its secret, so no kernel may use it, a dict or a set.
    """
    numba.core.runtime.rtsys.initialize(numba.core.registry.cpu_target.target_context)


@contextlib.contextmanager
def _optional(action: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.debug("cannot %s the kernel cache", action, exc_info=True)


@functools.cache
def _keep_symbols_apart() -> None:
    """Starts numba's count of functions at a random number, here and after each fork.

    That count is all that tells some symbols apart, such as two closures of one function in numba's library. If
    every process counted from 1, code saved by two of them could share a name, and a third would call the wrong one.
    """
    identity = numba.core.bytecode.FunctionIdentity
    next(identity._unique_ids)  # Raises if numba no longer counts here.

    def restart() -> None:
        identity._unique_ids = itertools.count(secrets.randbits(62))

    restart()
    os.register_at_fork(after_in_child=restart)


def _load(function: FunctionType, form: str, signature: Any, context: Any) -> Any:
    """The compiled kernel, or None."""
    for generation in (_generation, _installed_generation):
        with _optional("read"):
            path = _entry(function, form, signature, context, generation)
            with path.open("rb") as file:
                if generation is _generation and not _is_trusted(os.fstat(file.fileno())):
                    continue
                content = file.read()
            checksum = content[:_CHECKSUM_BYTES]
            payload = content[_CHECKSUM_BYTES:]
            if checksum == _checksum(path, payload):
                start_runtime()
                return numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(payload))
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """Loading a kernel runs it, so no other user may have written it. Installed ones are trusted as the code is."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _save(function: FunctionType, form: str, signature: Any, compiled: Any) -> None:
    with _optional("write"):
        if compiled.library.has_dynamic_globals:  # Addresses, which mean nothing to another process.
            return
        path = _entry(function, form, signature, compiled.target_context, _generation)
        payload = numba.core.serialize.dumps(compiled._reduce())
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f"{secrets.token_hex(16)}.tmp")
        try:
            temporary.touch(0o644, exist_ok=False)
            temporary.write_bytes(_checksum(path, payload) + payload)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + payload).digest()


def _entry(
    function: FunctionType, form: str, signature: Any, context: Any, generation: Callable[[str, Any], Path]
) -> Path:
    folder = generation(package_of(function), context.codegen().magic_tuple())
    return folder / f"{function.__name__}-{form}-{entry_key(function, signature)}"


def _installed_generation(package: str, processor: Any) -> Path:
    """Kernels that were compiled with the install, as in an image. They are read even where nothing can be written."""
    return folder_of(package) / "__pycache__" / _ROOT_NAME / f"{package}-{generation_key(package, processor)}"


@functools.cache
def _generation(package: str, processor: Any) -> Path:
    """The folder for a package's kernels. Its time of modification says when a process last began to use it."""
    folder = _root(package) / _installed_generation(package, processor).name
    with _optional("tidy"):
        if folder.exists():
            os.utime(folder)
        else:
            _prune(folder.parent)
    return folder


def _root(package: str) -> Path:
    """In the first writable one of numba's three places."""
    from numba.misc.appdirs import user_cache_dir

    for place in filter(None, (numba.config.CACHE_DIR, folder_of(package) / "__pycache__", user_cache_dir("numba"))):
        root = Path(place, _ROOT_NAME).absolute()
        with contextlib.suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
            if os.access(root, os.W_OK):
                return root
    raise PermissionError("no folder for compiled kernels is writable")


def _prune(root: Path) -> None:
    newest_first = sorted(((folder.stat().st_mtime, folder) for folder in root.iterdir()), reverse=True)
    for used, folder in newest_first[_KEPT_GENERATIONS:]:
        if time.time() - used > _KEPT_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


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
    packages = {package_of(function), _SHARED_PACKAGE}
    reached = [function]
    parts = []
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
    names = sorted(set(_names(function.__code__)))
    modules = [sys.modules[function.__module__]]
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
