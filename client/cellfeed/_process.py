"""Which process this is: its rank and job, its DataLoader worker, and its share of the cores."""

import gc
import getpass
import math
import multiprocessing
import os
import re
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from cellfeed import _checks as check
from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.scheduling import CORES

# MPI's launchers and the like. Their tasks may as well be a sweep of separate models, so a rank is not assumed.
_TASK_COUNTS = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "PMIX_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "MPIRUN_NPROCS",
    "JSM_NAMESPACE_SIZE",
    "FLUX_JOB_SIZE",
    "HOROVOD_SIZE",
    "PALS_LOCAL_SIZE",
)
_TASK_NUMBERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE")
# The usual names of a device mesh's dimensions whose processes work on the same cells.
_MODEL_DIMENSIONS = {"tp", "tensor_parallel", "pp", "pipeline_parallel", "cp", "context_parallel"}
_RUN_TOKENS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_USUAL_RANKS_A_NODE = 8


def worker_info() -> Any:
    """torch's record of this DataLoader worker, or None in any other process."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if hasattr(data, "get_worker_info") else None  # type: ignore[union-attr]


def _distributed() -> Any:
    """torch.distributed, if it has been started."""
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def find_rank(env: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """The process's rank and world size from torch.distributed, else from RANK and WORLD_SIZE, else 0 and 1."""
    if (distributed := _distributed()) is not None:
        return distributed.get_rank(), distributed.get_world_size()
    remedy = "start torch.distributed first, set RANK and WORLD_SIZE, or pass rank= and world_size="
    if "RANK" in env or env.get("WORLD_SIZE", "1") != "1":
        rank = env.get("RANK", "")
        world = env.get("WORLD_SIZE", "")
        if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
            raise Error(f"RANK={rank!r} and WORLD_SIZE={world!r} do not name a rank; {remedy}")
        return int(rank), int(world)
    # A batch script has SLURM_NTASKS too, but is one process until it starts a step.
    in_step = "SLURM_STEP_ID" in env or env.get("SLURM_PROCID", "0") != "0"
    tasks = env.get("SLURM_STEP_NUM_TASKS") or (env.get("SLURM_NTASKS", "1") if in_step else "1")
    if tasks != "1":
        raise Error(f"this Slurm step has {tasks} tasks but no known rank, so each would get the same cells; {remedy}")
    for name, alone in (*((name, "1") for name in _TASK_COUNTS), *((name, "0") for name in _TASK_NUMBERS)):
        if (env.get(name) or alone) != alone:
            raise Error(
                f"this process is one of several that mpirun or the like started ({name}={env[name]}) but has no known "
                f"rank, so each would get the same cells; {remedy} (0 and 1, if each trains a model of its own)"
            )
    return 0, 1


def mesh_rank() -> tuple[int, int] | None:
    """The data-parallel rank and size, if a device mesh such as Fabric's divides one model among processes."""
    distributed = _distributed()
    if distributed is None or distributed.get_world_size() == 1:
        return None
    found = _mesh_ranks(run_token(), distributed.get_pg_count())
    if len(found) > 1:
        raise Error("this process's device meshes disagree on its data-parallel rank; pass rank= and world_size=")
    return next(iter(found), None)


@lru_cache(1)
def _mesh_ranks(run: str, n_groups: int) -> set[tuple[int, int]]:
    """torch keeps no list of its meshes. Searching the heap takes a moment, so it is done anew only for new groups."""
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    found = set()
    for mesh in gc.get_referrers(kind) if kind else ():
        if type(mesh) is not kind or not mesh.mesh_dim_names or mesh.size() != find_rank()[1]:
            continue
        dimensions = zip(mesh.mesh_dim_names, mesh.shape, mesh.get_coordinate(), strict=True)
        data = [(size, place) for name, size, place in dimensions if name not in _MODEL_DIMENSIONS]
        rank = 0
        for size, place in data:
            rank = rank * size + place
        if (copies := math.prod(size for size, _ in data)) < mesh.size():
            found.add((rank, copies))
    return found


def data_parallel_rank(trainer: Any) -> tuple[int, int] | None:
    """A Lightning trainer's rank and world size for data, or None where they would be found without it."""
    try:
        sampler = trainer.distributed_sampler_kwargs
    except AssertionError:  # The strategy has yet to make its device mesh.
        return None
    rank = (int(sampler["rank"]), int(sampler["num_replicas"])) if sampler else None
    with suppress(Error):
        if rank == (mesh_rank() or find_rank()):
            return None
    return rank


def job_name(rank: int, world_size: int) -> str:
    """The same on every rank of a job.

    Shards of one model have the same rank. Each shard names its own job, in which the server finds each rank once.
    """
    env = os.environ.get
    if world_size == 1:
        return f"{socket.gethostname()}:{os.getpid()}"[:200]
    name = f"{env('MASTER_ADDR')}:{env('MASTER_PORT')}" if env("MASTER_ADDR") else ""
    name = f"slurm {env('SLURM_JOB_ID')}" if env("SLURM_JOB_ID") else name
    with suppress(Error):
        process, processes = find_rank()
        if processes > world_size:
            return f"{name[:180]} shard {(process - rank * (processes // world_size)) % processes}".lstrip()
    return name[:200]


def run_token() -> str:
    """Random, and the same on all ranks of one torch.distributed run; else "". No rank waits for another."""
    if (distributed := _distributed()) is None:
        return ""
    group = distributed.group.WORLD
    if group not in _RUN_TOKENS and worker_info() is None:  # A worker must keep off its parent's connection.
        _RUN_TOKENS[group] = ""
        with suppress(RuntimeError):
            store = distributed.distributed_c10d._get_default_store()
            # torchrun's store outlives the attempts that it restarts.
            key = f"cellfeed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/run"
            _RUN_TOKENS[group] = store.compare_set(key, "", secrets.token_hex(8)).decode()
    return _RUN_TOKENS.get(group, "")


def store_address() -> list[Any] | None:
    """Of torch.distributed's store: its host and port, or its file. None if there is none, or it is of another kind."""
    if (distributed := _distributed()) is None:
        return None
    store = distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if not hasattr(store, "check"):  # An old torch.
        return None
    if isinstance(store, distributed.TCPStore):
        return [store.host, store.port]
    return [store.path] if isinstance(store, distributed.FileStore) else None


def is_alone_on_its_host() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == "1"


def main_process() -> int:
    """This process, or in a DataLoader worker the one that it works for."""
    parent = multiprocessing.parent_process() if worker_info() is not None else None
    return parent.pid or 0 if parent else os.getpid()


def main_process_life() -> str:
    """Its host, number and start: a container that is started again has the first two again."""
    number = main_process()
    started = ""
    with suppress(OSError):
        started = Path(f"/proc/{number}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{socket.gethostname()[:150]}:{number}:{started}"


def user_name() -> str:
    """A container's user may have only a number."""
    with suppress(OSError, KeyError):
        return getpass.getuser().encode(errors="replace").decode()[:200]
    return str(os.getuid())


def given_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """The arguments `rank` and `world_size`, checked, or None if they were left out."""
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise Error(f"rank={rank} and world_size={world_size}: give both, or neither")
    world = check.whole("world_size", world_size, 1, limits.WORLD_SIZE)
    if check.whole("rank", rank or 0) >= world:
        raise Error(f"rank={rank} is not below world_size={world}; ranks count from 0")
    return int(rank or 0), world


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
