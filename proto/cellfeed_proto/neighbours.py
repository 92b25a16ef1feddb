"""Whether two processes can share memory: they run on one boot of one host, as one user, in the same namespaces."""

import os
from pathlib import Path

from cellfeed_proto.keyed import digest

# Linux's numbers. conda-forge's Python is built for an old libc, and so has no names for them.
ADD_SEALS, GET_SEALS = 1033, 1034
SEAL_SEAL, SEAL_SHRINK, SEAL_GROW = 1, 2, 4


def host_identity() -> str:
    """Equal in such processes; "" where the system does not say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return digest(boot, str(os.geteuid()), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")))
    except OSError:
        return ""
