"""Whether two processes can share memory: they run on one boot of one host, as one user, in the same namespaces."""

import os
from pathlib import Path

from cellfeed_proto.keyed import digest


def host_identity() -> str:
    """Equal in such processes; "" where the system does not say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return digest(boot, str(os.geteuid()), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")))
    except OSError:
        return ""
