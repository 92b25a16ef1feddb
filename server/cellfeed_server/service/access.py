"""Who may connect, and to which datasets."""

import hashlib
import ipaddress
import os
import re
import socket
import ssl
from typing import Any

import grpc

from cellfeed_proto.errors import Error, one_line
from cellfeed_proto.files import read_text
from cellfeed_server.config.settings import ServerConfig
from cellfeed_server.naming import naming
from cellfeed_server.service.peers import SocketEnd

TOKENS_VARIABLE = "CELLFEED_TOKENS"
_MAKE_CREDENTIALS = "run `cellfeed credentials DIR` and pass --credentials DIR"
Scope = frozenset[str] | None  # Dataset names; None for all.


class Tokens:
    """Only hashes are kept, so a look-up's timing says nothing of a token."""

    def __init__(self, path: str | None) -> None:
        self._scopes: dict[bytes, Scope] = {}
        self.required = path is not None or bool(os.environ.get(TOKENS_VARIABLE, "").strip())
        if path is not None:
            with naming(path):
                self._add(read_text(path).split("\n"), "line")
        with naming(TOKENS_VARIABLE):
            self._add(re.split(r"[;\n]", os.environ.get(TOKENS_VARIABLE, "")), "entry")

    def _add(self, lines: list[str], unit: str) -> None:
        for number, line in enumerate(lines, 1):
            words = re.split(r"(?:^|\s)#", line)[0].replace(",", " ").split()
            if words:
                if not re.fullmatch(r"[!-~]+", words[0]):
                    raise Error(f"the token in {unit} {number} is not plain ASCII; use letters, digits and punctuation")
                mark = _hashed(words[0])
                scope = frozenset(words[1:]) or None
                earlier = self._scopes.get(mark, frozenset())
                self._scopes[mark] = None if scope is None or earlier is None else scope | earlier

    def __len__(self) -> int:
        return len(self._scopes)

    def knows(self, token: str | None) -> bool:
        return not self.required or (token is not None and _hashed(token) in self._scopes)

    def allows(self, token: str | None, dataset: str) -> bool:
        scope = self._scopes.get(_hashed(token or ""), frozenset()) if self.required else None
        return scope is None or dataset in scope


def _hashed(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def bearer(metadata: Any) -> str | None:
    for key, value in metadata or ():
        if key == "authorization" and value[:7].lower() == "bearer ":
            return value[7:].strip()
    return None


def split_address(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isascii() or not port.isdigit() or int(port) > 65535:
        raise Error(f"{flag} {address!r} is not HOST:PORT; write it like 127.0.0.1:50051")
    return host.strip("[]"), int(port)


def side_address(address: str) -> str:
    """For metrics and health, a bare port is on loopback."""
    return address if ":" in address else f"127.0.0.1:{address}"


def check_free(address: str, flag: str) -> None:
    """gRPC would report the same failure, but over several lines of its own log."""
    family, *_, target = _resolved(address, flag)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(target)
        except OSError as error:
            raise _cannot_listen(address, flag, error) from None


def _resolved(address: str, flag: str) -> list[Any]:
    try:
        return socket.getaddrinfo(*split_address(address, flag), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(address, flag, error) from None


def _cannot_listen(address: str, flag: str, error: Exception) -> Error:
    return Error(f"cannot listen on {address}: {getattr(error, 'strerror', error)}; choose another with {flag}")


def ends_of(address: str) -> list[SocketEnd]:
    """What a loopback address stands for. For a name, gRPC may also take the loopback of a family not found here."""
    ends = {SocketEnd.of(*entry[4][:2]) for entry in _resolved(address, "--listen")}
    usual = [SocketEnd.of(host, split_address(address, "--listen")[1]) for host in ("127.0.0.1", "::1")]
    return [*ends, *(end for end in usual if all(end.ip.version != found.ip.version for found in ends))]


def first_tokens(config: ServerConfig) -> Tokens:
    """At the start, a list with no token is a mistake. Later it is how the last one is revoked."""
    if config.credentials and not os.path.exists(config.token_file or ""):
        raise Error(
            f"{config.token_file} is missing or out of reach; run `cellfeed credentials {config.credentials} HOST`"
        )
    tokens = Tokens(config.token_file)
    if tokens.required and not len(tokens):
        raise Error(f"{config.token_file or TOKENS_VARIABLE} lists no token; write one on each line")
    return tokens


def own_user_only(config: ServerConfig, tokens: Tokens) -> bool:
    """Whether nothing says who else may connect."""
    return not (tokens.required or config.tls_client_ca or config.no_auth)


def check_listen(config: ServerConfig, tokens: Tokens) -> None:
    """Refuses an address that is taken, or that would show cells or tokens to the network."""
    if not all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in _resolved(config.listen, "--listen")):
        if own_user_only(config, tokens):
            raise Error(
                f"--listen {config.listen} is open to the network; {_MAKE_CREDENTIALS}, or pass --no-auth to admit "
                "everyone"
            )
        if tokens.required and not (config.tls_cert or config.no_tls):
            raise Error(
                f"--listen {config.listen} has no TLS, so tokens and cells would cross the network in clear; "
                f"{_MAKE_CREDENTIALS}, or give --tls-cert and --tls-key, or pass --no-tls on a network that you trust"
            )
    if config.no_tls and config.tls_cert:
        raise Error(f"--no-tls contradicts the certificate {config.tls_cert}; leave one of them out")
    check_free(config.listen, "--listen")


def credentials(config: ServerConfig) -> Any:
    """TLS credentials, or None for plain connections."""
    if not (config.tls_cert or config.tls_key or config.tls_client_ca):
        return None
    if not (config.tls_cert and config.tls_key):
        raise Error("TLS needs both --tls-cert and --tls-key")
    paths = [path for path in (config.tls_key, config.tls_cert, config.tls_client_ca) if path]
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(config.tls_cert, config.tls_key, password="")
        if config.tls_client_ca:
            context.load_verify_locations(config.tls_client_ca)
        key, chain, *authority = (read_text(path).encode() for path in paths)
    except OSError as error:
        raise Error(
            f"cannot use {', '.join(paths)} for TLS ({one_line(error)}); give PEM files, and the certificate's own key "
            "with no passphrase"
        ) from None
    return grpc.ssl_server_credentials([(key, chain)], authority[0] if authority else None, bool(authority))
