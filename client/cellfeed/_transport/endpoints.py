"""The replicas behind an address, and the channel and credentials for one of them."""

import ipaddress
import os
import re
import socket
import ssl
from contextlib import suppress
from glob import escape, glob
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed_proto import limits
from cellfeed_proto.channel import client_options
from cellfeed_proto.errors import Error
from cellfeed_proto.files import own_token_file

_GRPC_BUNDLE = Path(grpc.__file__).parent / "_cython" / "_credentials" / "roots.pem"
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]*"  # OpenSSL trusts only these files of a folder.
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[^-]+-----END \1-----")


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
    if (tls := _tls(connection, endpoint)) is None:
        return grpc.insecure_channel(endpoint.target, options)
    ca, key, cert = (_pem(tls[name]) if name in tls else None for name in ("ca", "key", "cert"))
    options.append(("grpc.ssl_target_name_override", tls.get("server_name", endpoint.host)))
    credentials = grpc.ssl_channel_credentials(default_authorities() if ca is None else ca, key, cert)
    return grpc.secure_channel(endpoint.target, credentials, options)


def _tls(connection: Connection, endpoint: Endpoint) -> dict[str, str] | None:
    """The variable names its address, so that a job's other servers, such as a local one, are left as they are."""
    if connection.tls is not None:
        return connection.tls if isinstance(connection.tls, dict) else {}
    if not (setting := os.environ.get("CELLFEED_TLS")):
        return None
    address, _, authority = setting.partition("=")
    if not authority or not address.rpartition(":")[2].isdigit():
        raise Error("CELLFEED_TLS is not HOST:PORT=FILE; write it like storage:50051=tls.crt")
    return {"ca": authority} if address == f"{endpoint.host}:{endpoint.target.rpartition(':')[2]}" else None


def _pem(given: str) -> bytes:
    try:
        return given.encode() if "-----BEGIN CERTIFICATE-----" in given else Path(given).read_bytes()
    except OSError as error:
        shown = "the text given" if "-----BEGIN" in given else given  # It may be a key.
        raise Error(f"tls: cannot read {shown} ({error.strerror}); give the path of a PEM file") from None


def metadata(connection: Connection) -> list[tuple[str, str]]:
    token = connection.token
    if token is None:
        token = _own_token(connection) or os.environ.get("CELLFEED_TOKEN", "")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise Error("the token holds characters that are not plain ASCII; copy it again")
    return [("authorization", f"Bearer {token}")] if token else []


def _own_token(connection: Connection) -> str | None:
    """What a server of this user's has left for it at this address, where it could not tell users apart."""
    with suppress(OSError):
        return own_token_file(str(connection)).read_text()
    return None


def default_authorities() -> bytes | None:
    """The system's, where OpenSSL looks for them, and gRPC's own, as PEM. gRPC alone would use only the latter."""
    env = os.environ.get
    system = ssl.get_default_verify_paths()
    files = [env("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", ""), env(system.openssl_cafile_env, system.openssl_cafile)]
    if not os.path.isfile(files[0]):
        files[0] = str(_GRPC_BUNDLE)
    for folder in filter(None, env(system.openssl_capath_env, system.openssl_capath).split(os.pathsep)):
        files += glob(os.path.join(escape(folder), _HASHED_NAME))
    certificates: dict[bytes, None] = {}  # The three lists mostly agree, and every channel parses what it is given.
    for file in files:
        with suppress(OSError):
            certificates.update((match[0], None) for match in _CERTIFICATE.finditer(Path(file).read_bytes()))
    return b"\n".join(certificates) or None
