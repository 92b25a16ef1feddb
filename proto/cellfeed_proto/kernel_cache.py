"""Keeps kernels' machine code on disk. Whatever goes wrong here costs only a compilation.

numba's own cache notices an edit only to a kernel's own file, shares an index between processes with no lock, and
lets disk errors end the run. Here a folder holds one generation of a package's kernels, and a file holds one
signature of one kernel, behind a checksum. Files appear by renaming, and no index lists them, so nothing is locked.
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
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from cellfeed_proto import compiling
from cellfeed_proto.kernel_key import entry_key, folder_of, generation_key, package_of

_ROOT_NAME = "cellfeed-kernels"
# Other installs and other processors may share the folder, so a generation is deleted only if it is past both limits.
_KEPT_GENERATIONS = 12
_KEPT_SECONDS = 2 * 24 * 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger(__name__)


def attach(dispatcher: Any) -> None:
    """Has a numba dispatcher use this cache, unless numba's private hooks are not as expected."""
    compiling.announce(dispatcher)
    with _optional("use"):
        hooks, function = dispatcher._cache, dispatcher.py_func
        inspect.signature(hooks.load_overload).bind("signature", "context")
        inspect.signature(hooks.save_overload).bind("signature", "compiled")
        _keep_symbols_apart()
        hooks.load_overload = functools.partial(_load, function)
        hooks.save_overload = functools.partial(_save, function)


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


def _load(function: FunctionType, signature: Any, context: Any) -> Any:
    """The compiled kernel, or None."""
    for generation in (_generation, _installed_generation):
        with _optional("read"):
            path = _entry(function, signature, context, generation)
            with path.open("rb") as file:
                if generation is _generation and not _is_trusted(os.fstat(file.fileno())):
                    continue
                content = file.read()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(path, payload):
                start_runtime()
                return numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(payload))
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """Loading a kernel runs it, so no other user may have written it. Installed ones are trusted as the code is."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _save(function: FunctionType, signature: Any, compiled: Any) -> None:
    with _optional("write"):
        if compiled.library.has_dynamic_globals:  # Addresses, which mean nothing to another process.
            return
        path = _entry(function, signature, compiled.target_context, _generation)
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


def _entry(function: FunctionType, signature: Any, context: Any, generation: Callable[[str, Any], Path]) -> Path:
    folder = generation(package_of(function), context.codegen().magic_tuple())
    return folder / f"{function.__name__}-{entry_key(function, signature)}"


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
