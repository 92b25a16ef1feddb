"""Replicas as Ray actors. Ray starts them and restarts them; nothing here keeps track of who is alive."""

import os
import secrets
import socket
import tempfile
import threading
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from cellfeed import _checks as check
from cellfeed._certificates import KeyPair, self_signed
from cellfeed._connection import Connection
from cellfeed._local import local
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, need
from cellfeed_proto.files import CERTIFICATE, KEY, write_private

ray = need("ray", "ray", "cellfeed.integrations.ray")
__all__ = ["serve"]


def serve(
    *paths: str | os.PathLike[str], replicas: int | None = None, num_cpus: float = 0, **options: Any
) -> "Replicas":
    """Starts replicas in turn on the cluster's nodes, by default one on each, and waits until they are ready.

    `options` are those of `cellfeed serve`, and the paths must be readable on every node. Unless they say otherwise,
    the replicas get a random token and a certificate of their own, both of which the returned `address` carries.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if "listen" in options:
        raise Error("each replica listens on its own node's address; leave listen out")
    if not ray.is_initialized():
        ray.init()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= max(num_cpus, 1e-9)]
    if not nodes:
        raise Error(f"no node of the Ray cluster has the CPUs for a replica; lower num_cpus={num_cpus}")
    count = len(nodes) if replicas is None else check.whole("replicas", replicas, 1, limits.REPLICAS)
    chosen = {name for name, value in options.items() if value}
    token = None if chosen & {"credentials", "token_file", "tls_client_ca", "no_auth"} else secrets.token_urlsafe()
    pair = None
    tls: bool | str = False
    if "tls_cert" in chosen:
        tls = True
    elif "credentials" in chosen:
        tls = os.path.abspath(os.path.join(options["credentials"], CERTIFICATE))
    elif (token or "token_file" in chosen) and "no_tls" not in chosen:
        pair = self_signed(node["NodeManagerAddress"] for node in nodes)
        tls = pair.certificate
    given = [str(path) if "://" in str(path) else os.path.abspath(os.path.expanduser(path)) for path in paths]
    actors = []
    addresses = []
    for node in islice(cycle(nodes), count):
        # A restarted replica must come back where trainers know to find it.
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        host = node["NodeManagerAddress"]
        port = ray.get(ray.remote(_free_port).options(scheduling_strategy=here, num_cpus=0).remote(host))
        addresses.append(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        actor = ray.remote(_Replica).options(scheduling_strategy=here, num_cpus=num_cpus, max_restarts=-1)
        actors.append(actor.remote(given, {**options, "listen": addresses[-1]}, token, pair))
    result = Replicas(Connection(addresses, token=token, tls=tls), actors)
    try:
        for fault in ray.get([actor.fault.remote() for actor in actors]):
            if fault is not None:
                raise Error(fault)
    except BaseException:
        result.close()
        raise
    return result


class Replicas:
    """Pass `address` to trainers. The replicas live until `close`, or until this object is dropped."""

    def __init__(self, address: Connection, actors: list[Any]) -> None:
        self.address = address
        self.actors = actors

    def close(self) -> None:
        """Ends every replica for good."""
        for actor in self.actors:
            ray.kill(actor)

    def __enter__(self) -> "Replicas":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cellfeed replicas on {self.address}>"


def _free_port(host: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def _wait_for_port(address: str) -> None:
    """A restarted replica's last server may have yet to notice that its parent is gone."""
    host, _, port = address.rpartition(":")
    for _ in range(20):
        with suppress(OSError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host.strip("[]"), int(port)), family=family).close()
            return
        time.sleep(0.5)


class _Replica:
    """The server is a child process, and each of the two ends when the other does."""

    def __init__(self, paths: list[str], options: dict[str, Any], token: str | None, pair: KeyPair | None) -> None:
        if token is not None:
            os.environ["CELLFEED_TOKENS"] = token
        self._fault: str | None = None
        # The server reads its key as it starts, so that is on disk for no longer.
        with tempfile.TemporaryDirectory(prefix="cellfeed-") as folder:
            if pair is not None:
                options = {**options, "tls_cert": Path(folder, CERTIFICATE), "tls_key": Path(folder, KEY)}
                write_private(options["tls_cert"], pair.certificate)
                write_private(options["tls_key"], pair.key)
            self._start(paths, options)

    def _start(self, paths: list[str], options: dict[str, Any]) -> None:
        _wait_for_port(options["listen"])
        try:
            self._server = local(*paths, **options)
        except Error as error:
            self._fault = str(error)
        else:
            threading.Thread(target=self._end_with_server, daemon=True).start()

    def _end_with_server(self) -> None:
        self._server.wait()
        os._exit(1)

    def fault(self) -> str | None:
        return self._fault
