"""The server's life: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TypeVar

import grpc
import pyarrow as pa
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cellfeed_proto import limits
from cellfeed_proto.channel import SERVER_OPTIONS, SERVICE
from cellfeed_proto.errors import Error, need
from cellfeed_proto.scheduling import schedule_as_batch
from cellfeed_server.config.settings import Config, DatasetConfig
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.served import Served, serve
from cellfeed_server.owners import PASSES
from cellfeed_server.query.resolved import get_ready
from cellfeed_server.service import access, host, signals
from cellfeed_server.service.gate import Gate
from cellfeed_server.service.host import THREADS
from cellfeed_server.service.housekeeping import Housekeeper
from cellfeed_server.service.servicer import Service
from cellfeed_server.sources.formats.tiledb.tiled import allow_reads
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.level import DiskLevel
from cellfeed_server.store.scratch_rows import ScratchRows
from cellfeed_server.store.store import Store

log = logging.getLogger("cellfeed")
Result = TypeVar("Result")
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
_BUDGET_A_PASS = 256 << 20  # Whole passes are outside the budget, so a small one is taken as a sign of a small machine.
_TICK_SECONDS = 1.0
_PROGRESS_SECONDS = 5.0


def run(load: Callable[[], Config], parent: int | None, progress: ProgressBar, ready: Callable[[], None]) -> None:
    """Serves until told to stop, or until process `parent` is no longer this one's parent."""
    host.tune_allocator()
    schedule_as_batch()
    # Arrow's own allocator would keep a second store of freed memory, outside the one that is tuned and trimmed.
    pa.set_memory_pool(pa.system_memory_pool())
    uvloop.run(_Server(load, parent, progress, ready).serve())


class _Server:
    def __init__(
        self, load: Callable[[], Config], parent: int | None, progress: ProgressBar, ready: Callable[[], None]
    ) -> None:
        self._load, self._parent, self._progress, self._config = load, parent, progress, load()
        self._ready = ready
        settings = self._config.server
        tokens = access.first_tokens(settings)
        if settings.cache_size is not None and settings.cache_dir is None:
            raise Error("--cache-size limits the disk cache; give its folder with --cache-dir")
        if settings.scratch_size is not None and settings.cache_dir is not None:
            raise Error("--scratch-size is for a server with no --cache-dir; limit the disk cache with --cache-size")
        access.check_listen(settings, tokens)
        self._credentials = access.credentials(settings)
        level: DiskLevel = ScratchRows(settings.scratch_size)
        if settings.cache_dir is not None:
            size = host.default_cache_size(settings.cache_dir) if settings.cache_size is None else settings.cache_size
            level = Disk(settings.cache_dir, int(size))
        self._service = Service(Store(int(settings.memory or host.default_memory()), level, settings.threads), tokens)
        store = self._service.store
        allow_reads(store.threads, store.budget.limit)
        PASSES.at_once = max(min(store.threads, store.budget.limit // _BUDGET_A_PASS), PASSES.at_once)
        self._housekeeper = Housekeeper(self._service)

    async def serve(self) -> None:
        settings, service = self._config.server, self._service
        self._stop, self._reload = asyncio.Event(), asyncio.Event()
        signals.listen(self._stop, self._reload, settings.drain)

        gate = Gate(service, access.own_user_only(settings, service.tokens))
        server = grpc.server(THREADS, [service.handler()], [gate], SERVER_OPTIONS, 2 * limits.STREAMS)
        checks = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

        def report(serving: bool) -> None:
            for name in ("", SERVICE):
                checks.set(name, getattr(health_pb2.HealthCheckResponse, "SERVING" if serving else "NOT_SERVING"))

        try:
            if self._credentials is None:
                port = server.add_insecure_port(settings.listen)
            else:
                port = server.add_secure_port(settings.listen, self._credentials)
        except RuntimeError:
            raise Error(f"cannot listen on {settings.listen}; choose another address with --listen") from None
        service.rings.port = port
        address = f"{settings.listen.rpartition(':')[0]}:{port}"
        metrics = settings.metrics and _serve_metrics(settings.metrics, service)
        servers = [server]
        if settings.health is not None:
            access.check_free(access.side_address(settings.health), "--health")
            servers.append(grpc.server(THREADS, options=SERVER_OPTIONS))
            health_pb2_grpc.add_HealthServicer_to_server(checks, servers[-1])
            servers[-1].add_insecure_port(access.side_address(settings.health))
        report(False)
        cleanup = ExitStack()
        cleanup.enter_context(gate.listening(address))
        for one in servers:
            one.start()
        tasks = [asyncio.ensure_future(task) for task in (self._stop.wait(), self._watch_parent(), self._keep_house())]
        try:
            opening = _in_thread(
                lambda: {name: self._open(name, entry) for name, entry in self._config.datasets.items()}
            )
            await asyncio.wait([opening, tasks[0]], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not self._stop.is_set():
                service.datasets, service.closed = opening.result(), None
                report(True)
                self._announce(address, metrics)
                tasks.append(asyncio.ensure_future(self._reload_when_asked()))
                await self._stop.wait()
                report(False)
                await self._drain()
        finally:
            cleanup.close()
            for task in tasks:
                task.cancel()
            for one in servers:
                one.stop(None)

    def _open(self, name: str, config: DatasetConfig) -> Served:
        """What is served under the name already goes on, with its caches."""
        served = self._service.datasets.get(name)
        with self._progress(f"opening {name}") as bar:
            advance = bar if sys.stderr.isatty() else _logged(name)
            if served is None:
                served = serve(name, config, self._service.store, advance)
            elif not served.open(config, advance):
                return served
            get_ready(served.dataset)
        _log_dataset(served.dataset)
        return served

    def _announce(self, address: str, metrics: str | None) -> None:
        service = self._service
        log.info("serving", extra={"address": address, "memory": service.store.budget.limit, "metrics": metrics})
        self._ready()
        print(f"listening on {address}", flush=True)
        if metrics:
            print(f"metrics on {metrics}", flush=True)

    async def _drain(self) -> None:
        self._service.closed = "the server is shutting down"
        log.info("draining", extra={"streams": len(self._service.activity.streams())})
        self._stop.clear()  # A second signal ends the wait.
        deadline = time.monotonic() + self._config.server.drain
        while self._service.activity.streams() and time.monotonic() < deadline and not self._stop.is_set():
            await asyncio.sleep(0.05)

    async def _watch_parent(self) -> None:
        while self._parent is None or os.getppid() == self._parent:
            await asyncio.sleep(_TICK_SECONDS)
        self._stop.set()

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await _in_thread(self._housekeeper.tick)
            except Exception:
                log.exception("housekeeping failed")

    async def _reload_when_asked(self) -> None:
        while await self._reload.wait():
            self._reload.clear()
            try:
                await self._reload_now()
            except Exception as error:
                log.error("reload failed", extra={"cause": str(error)}, exc_info=not isinstance(error, Error))

    async def _reload_now(self) -> None:
        """Tokens come first and apart, so that one can be revoked while a dataset is broken."""
        service, settings = self._service, self._config.server
        try:
            service.tokens = await _in_thread(lambda: access.Tokens(settings.token_file))
            service.interrupt_outdated()
        except Error as error:
            log.error("tokens not reloaded", extra={"cause": str(error)})
        config, datasets = await _in_thread(self._load), {}
        if config.server != settings:
            log.warning("server settings take effect only on a restart")
        for name, entry in config.datasets.items():
            try:
                datasets[name] = await _in_thread(partial(self._open, name, entry))
            except Error as error:
                log.error("dataset not reloaded", extra={"dataset": name, "cause": str(error)})
                if name in service.datasets:
                    datasets[name] = service.datasets[name]
        for name in service.datasets.keys() - datasets.keys():
            self._housekeeper.retire(service.datasets[name])
        service.datasets = datasets
        service.interrupt_outdated()
        log.info("reloaded", extra={"datasets": list(datasets), "tokens": len(service.tokens)})


def _serve_metrics(address: str, service: Service) -> str:
    need("prometheus_client", "server", "--metrics")
    from cellfeed_server.service.metrics import serve_metrics

    return serve_metrics(address, service.readings)


def _in_thread(function: Callable[[], Result]) -> "asyncio.Future[Result]":
    return asyncio.wrap_future(THREADS.submit(function))


def _logged(name: str) -> Callable[[int, int], None]:
    """Progress as log lines, for where a bar cannot be drawn. An opening that is over quickly writes none."""
    due = time.monotonic() + _PROGRESS_SECONDS

    def advance(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_SECONDS
            log.info("opening", extra={"dataset": name, "opened": done, "sources": total})

    return advance


def _log_dataset(dataset: Dataset) -> None:
    about = {"dataset": dataset.name}
    log.info("dataset opened", extra={**about, "cells": dataset.n_cells, "fingerprint": dataset.fingerprint})
    for finding in dataset.findings:
        log.warning(str(finding), extra={**about, "code": finding.code})
