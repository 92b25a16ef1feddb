"""Which user holds the other end of a TCP connection within this host. Only Linux says."""

import errno
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_SOCK_DIAG, _BY_FAMILY, _ERROR, _REQUEST = 4, 20, 2, 1
_HEADER = struct.Struct("=IHHII")
_ANSWER = struct.Struct("=xB62xII")  # State, user and inode.
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_LOOPBACK_DEVICE = 1
_LISTENING = 10


class SocketEnd(NamedTuple):
    ip: Ip
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "SocketEnd":
        """An IPv4 address is one, even as an IPv6 socket spells it."""
        ip = ipaddress.ip_address(host)
        return cls(getattr(ip, "ipv4_mapped", None) or ip, port)


def user_at(peer: SocketEnd, server: SocketEnd) -> int | None:
    """The user whose open socket at `peer` is connected to `server`, if there is one.

    A socket that was closed lingers, and is listed as root's. It has no inode, and so counts as nobody's here.
    Answers must not be remembered, since any user may be the next to have a port.
    """
    ask = _way_to_ask()
    return ask(peer, server) if ask and peer.ip.version == server.ip.version else None


def can_tell() -> bool:
    return _way_to_ask() is not None


@cache
def _way_to_ask() -> Callable[[SocketEnd, SocketEnd], int | None] | None:
    """The first that gets a connection of our own right."""
    if sys.platform == "linux":
        for ask in (ask_the_kernel, read_the_tables):
            with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
                client.connect(listener.getsockname())
                user = ask(SocketEnd.of(*client.getsockname()), SocketEnd.of(*listener.getsockname()))
                if user == os.geteuid() and not _stands_for_many(user):
                    return ask
    return None


def _stands_for_many(user: int) -> bool:
    """Inside a user namespace, all the users that it does not map have one number."""
    with suppress(OSError):
        maps_everyone = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
        return not maps_everyone and user == int(Path("/proc/sys/kernel/overflowuid").read_text())
    return False


def ask_the_kernel(peer: SocketEnd, server: SocketEnd) -> int | None:
    """One look-up in its hash table, however many sockets the host has."""
    family = socket.AF_INET if peer.ip.version == 4 else socket.AF_INET6
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ALL_STATES)
    request += struct.pack("!HH16s16s", peer.port, server.port, peer.ip.packed, server.ip.packed)
    request += struct.pack("=III", _LOOPBACK_DEVICE, _NO_COOKIE, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _REQUEST, 0, 0) + request)
        reply = link.recv(8192, socket.MSG_DONTWAIT)  # It was queued during the send.
    if _HEADER.unpack_from(reply)[1] == _ERROR:
        number = -struct.unpack_from("=i", reply, _HEADER.size)[0]
        if number == errno.ENOENT:
            return None
        raise OSError(number, os.strerror(number))
    state, user, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # With no such connection, the kernel answers with whatever listens on the peer's port.
    return user if inode and state != _LISTENING else None


def read_the_tables(peer: SocketEnd, server: SocketEnd) -> int | None:
    """For kernels that take no such question. It reads a line for each socket of the host."""
    for table, size in (("tcp6", 16), ("tcp", 4)):
        if len(peer.ip.packed) <= size:
            wanted = f" {_as_listed(peer, size)} {_as_listed(server, size)} "
            with suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:
                for fields in (line.split() for line in lines if wanted in line):
                    user = int(fields[7])
                    inode = int(fields[9])
                    if inode:
                        return user
    return None


def _as_listed(end: SocketEnd, size: int) -> str:
    packed = end.ip.packed if len(end.ip.packed) == size else ipaddress.ip_address(f"::ffff:{end.ip}").packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{end.port:04X}"
