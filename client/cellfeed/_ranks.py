"""Which rank this process is, and of which job."""

import os
import socket
import sys
from collections.abc import Mapping

from cellfeed_proto.errors import Error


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


def job_name(world_size: int) -> str:
    """The same on every rank of a job."""
    env = os.environ.get
    if world_size == 1:
        return f"{socket.gethostname()}:{os.getpid()}"[:200]
    if env("SLURM_JOB_ID"):
        return f"slurm {env('SLURM_JOB_ID')}"[:200]
    return f"{env('MASTER_ADDR')}:{env('MASTER_PORT')}"[:200] if env("MASTER_ADDR") else ""
