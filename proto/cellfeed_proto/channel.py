"""How the two ends meet: the service and its version, gRPC's options, and shared memory on one host."""

import os
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from cellfeed_proto import limits
from cellfeed_proto.keyed import digest

SERVICE = "cellfeed.v1.Feed"
PROTOCOL = 5  # A client works only with a server that has the same one.
HEARTBEAT_SECONDS = 1.0
FAULT = "cellfeed-fault"  # A key of trailing metadata: "storage", "compiling" or "internal". A status cannot tell.

Options = list[tuple[str, int]]

_BOTH: Options = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    # Large HTTP/2 frames and socket reads more than double the bytes a core can move.
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    # All five are needed before a frozen peer is noticed.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]

SERVER_OPTIONS: Options = [
    *_BOTH,
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Otherwise a second server binds a taken port and silently gets half of the connections.
    ("grpc.so_reuseport", 0),
]
# Linux's numbers. conda-forge's Python is built for an old libc, and so has no names for them.
ADD_SEALS = 1033
GET_SEALS = 1034
SEAL_SEAL = 1
SEAL_SHRINK = 2
SEAL_GROW = 4


def client_options(proxy: bool) -> Options:
    return [
        *_BOTH,
        # A shared pool would hand a forked child its parent's socket.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(proxy)),
        # The client retries from its own position; gRPC's retries would only buffer.
        ("grpc.enable_retries", 0),
        # A fixed window bounds what waits in gRPC for a slow trainer; probing lets it grow to tens of MiB.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 8 << 20),
    ]


def host_identity() -> str:
    """Equal in such processes; "" where the system does not say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return digest(boot, str(os.geteuid()), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")))
    except OSError:
        return ""


def plain(value: Any) -> Any:
    """A protobuf message as dicts, lists and numbers. Protobuf's own JSON form makes strings of 64-bit integers."""
    if isinstance(value, Message):
        return {field.name: plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | bytes | int | float):
        return value
    return (
        {key: plain(item) for key, item in sorted(value.items())} if hasattr(value, "items") else [*map(plain, value)]
    )
