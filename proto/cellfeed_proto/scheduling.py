"""How cellfeed's own threads share the cores."""

import os
from contextlib import suppress

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def schedule_as_batch() -> None:
    """For this thread and those that it starts. Once woken, they would take the core from a holder of the GIL."""
    with suppress(AttributeError, OSError):  # Only Linux has it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
