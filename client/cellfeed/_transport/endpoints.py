"""The replicas behind an address, and the channel and credentials for one of them."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._transport.authorities import default_authorities
from cellfeed_proto import limits
from cellfeed_proto.channel import client_options
from cellfeed_proto.errors import Error


class Endpoint(NamedTuple):
    target: str
    host: str  # The name that its certificate must carry.


def endpoints(connection: Connection) -> list[Endpoint]:
    """The replicas, in an order that every rank agrees on."""
    found = []
    for address in check.texts("address", connection.address):
        host, _, port = address.rpartition(":")
        try:
            answers = [] if connection.proxy else socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            answers = []
        known = {ipaddress.ip_address(answer[4][0]) for answer in answers}
        # A host with an address in each family is still one host.
        chosen = sorted(str(ip) for ip in known if ip.version == 4) or sorted(f"[{ip}]" for ip in known)
        found += [Endpoint(f"{ip}:{port}", host) for ip in chosen] if len(chosen) > 1 else [Endpoint(address, host)]
    return sorted(set(found))[: limits.REPLICAS]


def open_channel(connection: Connection, endpoint: Endpoint) -> Any:
    options: list[tuple[str, Any]] = [*client_options(connection.proxy)]
    if connection.tls is None:
        return grpc.insecure_channel(endpoint.target, options)
    tls = connection.tls if isinstance(connection.tls, dict) else {}
    try:
        ca, key, cert = (Path(tls[name]).read_bytes() if name in tls else None for name in ("ca", "key", "cert"))
    except OSError as error:
        raise Error(f"tls: cannot read {error.filename} ({error.strerror}); give the path of a PEM file") from None
    options.append(("grpc.ssl_target_name_override", tls.get("server_name", endpoint.host)))
    credentials = grpc.ssl_channel_credentials(default_authorities() if ca is None else ca, key, cert)
    return grpc.secure_channel(endpoint.target, credentials, options)


def metadata(connection: Connection) -> list[tuple[str, str]]:
    token = (os.environ.get("CELLFEED_TOKEN", "") if connection.token is None else connection.token).strip()
    if not (token.isascii() and token.isprintable()):
        raise Error("the token holds characters that are not plain ASCII; copy it again")
    return [("authorization", f"Bearer {token}")] if token else []
