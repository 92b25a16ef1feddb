"""How many of this machine's cores are this process's to use."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from cellfeed._torch import worker_info
from cellfeed_proto.scheduling import CORES

_USUAL_RANKS_A_NODE = 8


def own_cores() -> int:
    worker = worker_info()
    cores = rank_cores(min([CORES, *quotas(Path("/"))]), os.environ)
    return max(cores // (1 if worker is None else worker.num_workers), 1)


def rank_cores(allowed: int, env: Mapping[str, str]) -> int:
    """One rank's share of the cores that it is allowed to run on."""

    def count(name: str) -> int:
        digits = re.match(r"[0-9]{1,9}", env.get(name, ""))  # Slurm writes "4(x2),3".
        return int(digits[0]) if digits else 0

    if ranks := count("LOCAL_WORLD_SIZE"):
        return allowed // ranks
    if (tasks := count("SLURM_STEP_TASKS_PER_NODE")) > 1:  # Slurm may have bound each task to its share already.
        return min(allowed, (count("SLURM_CPUS_ON_NODE") or allowed) // tasks)
    if "LOCAL_RANK" in env:  # Lightning's launcher does not say how many ranks a node has.
        return allowed // min(count("WORLD_SIZE") or 1, _USUAL_RANKS_A_NODE)
    return allowed


def quotas(root: Path) -> Iterator[int]:
    """The CPU limits, in cores, of this process's control groups and of those above them."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for folder in (mount / controllers / above for above in (group, *group.parents)):
                with suppress(OSError, ValueError):  # No limit is "max", or -1.
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    if quota > 0:
                        yield math.ceil(quota / period)
