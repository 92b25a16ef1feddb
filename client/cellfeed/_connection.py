"""Where the servers are and how to reach them. Plain data: it holds no socket, so it survives fork and pickle."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from cellfeed import _checks as check
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short

_TLS_KEYS = ("ca", "cert", "key", "server_name")


@dataclass(frozen=True)
class Connection:
    """`address` is "host:port" or a list of replicas; a name that resolves to several addresses stands for them all.

    `tls` is True for the system's authorities, the path of an authority's PEM file, or a mapping with any of "ca",
    "cert", "key" and "server_name". An authority may also be given as the PEM text itself. With no `tls`, the variable
    CELLFEED_TLS, as "HOST:PORT=AUTHORITY", gives that of one address. With no `token`, CELLFEED_TOKEN is sent.
    A lost server is tried again for `retry_for` seconds. `prefetch` counts batches.
    `threads` unpack and preprocess them; the default suits the cores that this rank has.
    Frames from a server on this host come through shared memory, unless `shared_memory` is False.
    `compression="zstd"` suits slow links. `proxy` is whether to obey `http_proxy` and the like.
    """

    address: str | Sequence[str]
    _: KW_ONLY
    token: str | None = field(default=None, repr=False)
    tls: bool | str | os.PathLike[str] | Mapping[str, Any] | None = None
    retry_for: float = 60.0
    prefetch: int | None = None
    threads: int | None = None
    compression: Literal["zstd"] | None = None
    proxy: bool = False
    shared_memory: bool = True

    def __post_init__(self) -> None:
        addresses = tuple(dict.fromkeys(check.texts("address", self.address)))
        limits.within("the number of replicas", len(addresses), limits.REPLICAS)
        for address in addresses or ("",):
            host, _, port = address.rpartition(":")
            if (
                not host
                or "/" in host
                or " " in host
                or not port.isascii()
                or not port.isdigit()
                or not 0 < int(port) < 65536
            ):
                raise Error(
                    f"address {short(address)} is not host:port; to read files on this machine, use cellfeed.local"
                )
        if self.compression is not None:
            check.choice("compression", self.compression, ("zstd",))
        if self.token is not None and not isinstance(self.token, str):
            raise Error("token is not text; give a string")
        tls = {} if self.tls is True else {"ca": self.tls} if isinstance(self.tls, str | os.PathLike) else self.tls
        if isinstance(tls, Mapping):
            tls = {check.choice("a key of tls", key, _TLS_KEYS): os.fspath(value) for key, value in tls.items()}
        if (isinstance(tls, dict) and ("cert" in tls) != ("key" in tls)) or not (isinstance(tls, dict) or not tls):
            raise Error(
                "tls is wrong; give True, an authority's PEM file, or a mapping with both or neither of cert and key"
            )
        check.settle(
            self,
            address=addresses[0] if len(addresses) == 1 else addresses,
            tls=(tls or True) if isinstance(tls, dict) else None,
            shared_memory=check.flag("shared_memory", self.shared_memory),
            retry_for=check.number("retry_for", self.retry_for, 0),
            prefetch=None if self.prefetch is None else check.whole("prefetch", self.prefetch, 0, 1 << 16),
            threads=None if self.threads is None else check.whole("threads", self.threads, 1, 256),
        )

    def __str__(self) -> str:
        return ", ".join(check.texts("address", self.address))


Address = str | Sequence[str] | Connection


def connection_of(address: Address) -> Connection:
    """A client, and whatever has an `address`, stand for their servers."""
    if not isinstance(address, Connection):
        address = getattr(address, "connection", None) or getattr(address, "address", address)
    return address if isinstance(address, Connection) else Connection(address)
