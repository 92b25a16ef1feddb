"""The check in front of every call but those for health, which say only whether the server is up."""

import functools
import hmac
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import grpc

from cellfeed_proto.errors import Error
from cellfeed_proto.files import own_token_file, write_private
from cellfeed_server.service import access, peers
from cellfeed_server.service.peers import SocketEnd
from cellfeed_server.service.servicer import Service

_BEHAVIOURS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
_NO_TOKEN = "the token is missing or unknown; set CELLFEED_TOKEN, or pass Connection(address, token=...)"
_OTHER_USER = (
    "this server admits only the user who started it; to share it, start it with tokens (--token-file), "
    "and set CELLFEED_TOKEN"
)


class Gate(grpc.ServerInterceptor):
    """Admits known tokens, or with `own_user_only` the server's own user, who is recognised inside `listening`."""

    def __init__(self, service: Service, own_user_only: bool) -> None:
        self._service = service
        self._own_user_only = own_user_only
        self._ends: list[SocketEnd] = []
        self._own_token: str | None = None
        self._no_own_token = ""

    @contextmanager
    def listening(self, address: str) -> Iterator[None]:
        """Where the system cannot name a peer's user, proof is a token in a file that only that user can read."""
        if not self._own_user_only or peers.can_tell():
            self._ends = access.ends_of(address)
            yield
            return
        path = own_token_file(address)
        self._own_token = secrets.token_urlsafe()
        self._no_own_token = f"{_OTHER_USER}. That user dials {address}, or sends the token in ~/.cache/cellfeed"
        try:
            path.unlink(missing_ok=True)
            write_private(path, self._own_token)
        except OSError as error:
            raise Error(
                f"this system cannot say which user connects, and {path} cannot be written ({error.strerror}); "
                f"give the server a token in {access.TOKENS_VARIABLE}, and its clients the same in CELLFEED_TOKEN"
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()

    def intercept_service(self, continuation: Any, details: Any) -> Any:
        if details.method.startswith("/grpc.health.v1."):
            return continuation(details)
        token = access.bearer(details.invocation_metadata)
        if not self._own_user_only:
            return continuation(details) if self._service.tokens.knows(token) else self._refusal(_NO_TOKEN)
        if self._own_token is not None:
            known = hmac.compare_digest((token or "").encode(), self._own_token.encode())
            return continuation(details) if known else self._refusal(self._no_own_token)
        # gRPC names the peer only to the handler.
        if (handler := continuation(details)) is None:
            return None
        name = next(name for name in _BEHAVIOURS if getattr(handler, name))
        return handler._replace(**{name: self._for_own_user(getattr(handler, name))})

    def _for_own_user(self, behaviour: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(behaviour)  # Keeps its choice of thread pool.
        def checked(request: Any, context: Any) -> Any:
            peer = context.peer()
            if not peer.startswith(("ipv4:", "ipv6:")):  # As for a call that ended while it waited its turn.
                context.abort(grpc.StatusCode.UNAVAILABLE, "the call was cancelled")
            try:
                users = self._users_at(peer)
            except OSError as error:
                context.abort(grpc.StatusCode.UNAVAILABLE, f"the server cannot look up its caller: {error.strerror}")
            if not users:  # As a rule the caller has left, which is no error of the server's.
                context.abort(grpc.StatusCode.UNAUTHENTICATED, _OTHER_USER)
            if users != {os.geteuid()}:
                self._refuse(context, _OTHER_USER)
            return behaviour(request, context)

        return checked

    def _users_at(self, peer: str) -> set[int]:
        """gRPC does not say which of the server's addresses was dialled, so each is tried."""
        address = unquote(peer).partition(":")[2]
        end = SocketEnd.of(*access.split_address(address, "the peer"))
        return {user for own in self._ends if (user := peers.user_at(end, own)) is not None}

    def _refusal(self, message: str) -> Any:
        return grpc.stream_stream_rpc_method_handler(lambda requests, context: self._refuse(context, message))

    def _refuse(self, context: Any, message: str) -> None:
        self._service.errors += 1
        context.abort(grpc.StatusCode.UNAUTHENTICATED, message)
