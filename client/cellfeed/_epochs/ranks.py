"""Which rank this process is, and of which job."""

import getpass
import os
import socket
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cellfeed import _checks as check
from cellfeed_proto import limits
from cellfeed_proto.errors import Error

_LIGHTNING_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def find_rank(env: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """The rank and world size from torch.distributed, else from RANK and WORLD_SIZE, else 0 and 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    remedy = "start torch.distributed first, set RANK and WORLD_SIZE, or pass rank= and world_size="
    if "RANK" in env or env.get("WORLD_SIZE", "1") != "1":
        rank, world = env.get("RANK", ""), env.get("WORLD_SIZE", "")
        if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
            raise Error(f"RANK={rank!r} and WORLD_SIZE={world!r} do not name a rank; {remedy}")
        return int(rank), int(world)
    # A batch script has SLURM_NTASKS too, but is one process until it starts a step.
    in_step = "SLURM_STEP_ID" in env or env.get("SLURM_PROCID", "0") != "0"
    tasks = env.get("SLURM_STEP_NUM_TASKS") or (env.get("SLURM_NTASKS", "1") if in_step else "1")
    if tasks != "1":
        raise Error(f"this Slurm step has {tasks} tasks but no known rank, so each would get the same cells; {remedy}")
    return 0, 1


def running_trainer() -> Any:
    """The Lightning trainer whose loop called this, or None. Lightning tells a loader nothing, so this has to look."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_run" and frame.f_globals.get("__name__") in _LIGHTNING_TRAINERS:
            return frame.f_locals["self"]
    return None


def data_parallel_rank(trainer: Any) -> tuple[int, int] | None:
    """A Lightning trainer's rank and world size for data, or None where they are those of the process."""
    try:
        sampler = trainer.distributed_sampler_kwargs
    except AssertionError:  # The strategy has yet to make its device mesh.
        return None
    rank = (int(sampler["rank"]), int(sampler["num_replicas"])) if sampler else None
    with suppress(Error):
        if rank == find_rank():
            return None
    return rank


def job_name(rank: int, world_size: int) -> str:
    """The same on every rank of a job.

    Shards of one model have the same rank. Each shard names its own job, since the server takes a second process of
    one rank for a restart, and would then find the other ranks on the wrong epoch.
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
