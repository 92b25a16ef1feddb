"""What the server takes from, and sets on, the machine it runs on."""

import ctypes
import gc
import platform
import shutil
from contextlib import suppress
from pathlib import Path

from cellfeed_proto.scheduling import CORES
from cellfeed_server import host_memory

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_CORES_A_HEAP = 2  # Threads queue at a single heap, and each further one keeps freed memory of its own.


def default_memory() -> int:
    """Half of what the machine, or the tightest control group above this process, allows."""
    return host_memory.limit() // 2


def default_cache_size(folder: str) -> int:
    """Half of the room that the cache's disk would have without it."""
    path = Path(folder).absolute()
    with suppress(OSError):
        used = sum(file.lstat().st_size for file in path.glob("v*/*"))
        return (shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free + used) // 2
    return 0


def tune_allocator() -> None:
    """Keeps freed buffers for reuse. Handing them back costs a page fault for every 4 KiB of every frame."""
    if _LIBC is not None:
        for setting, value in (
            (_MMAP_THRESHOLD, 32 << 20),
            (_TRIM_THRESHOLD, 64 << 20),
            (_ARENA_MAX, max(CORES // _CORES_A_HEAP, 1)),
        ):
            _LIBC.mallopt(setting, value)


def return_memory() -> None:
    """Abandoned streams leave cycles, through their exceptions, that hold frames."""
    gc.collect()
    if _LIBC is not None:
        _LIBC.malloc_trim(0)
