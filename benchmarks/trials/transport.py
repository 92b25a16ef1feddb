"""Chooses how frames travel, and checks that they did. The release's client knows only the socket."""

from typing import Any

import cellfeed

SOCKET, ONE_HOST = "socket", "shared memory"  # As `stats()` names them.
TITLES = {SOCKET: "over the socket", ONE_HOST: "on one host"}


def connection(address: str, transport: str = SOCKET, **options: Any) -> cellfeed.Connection:
    if hasattr(cellfeed.Connection, "shared_memory"):
        options["shared_memory"] = transport == ONE_HOST
    return cellfeed.Connection(address, **options)


def check_transport(cells: Any, transport: str = SOCKET) -> None:
    used = cells.stats().get("transport", SOCKET)
    if used != transport:
        raise SystemExit(f"this case is for transport {transport!r}, but its frames came by {used!r}")
