"""How much memory this process may have, and how much more it can take."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def limit() -> int:
    """What the machine, or the tightest control group above this process, allows."""
    allowed = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            root, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):
                    allowed.append(int(Path(f"/sys/fs/cgroup/{root}/{group}/{name}").read_text()))
    return min(allowed)


def available() -> int:
    """The limit itself, on a system that does not say what is in use."""
    try:
        return min(limit() - _entry("/proc/self/status", "RssAnon"), _entry("/proc/meminfo", "MemAvailable"))
    except (OSError, KeyError):
        return limit()


def _entry(path: str, name: str) -> int:
    entries = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return int(entries[name].split()[0]) * 1024
