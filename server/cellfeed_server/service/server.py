"""The server's life: start, reload on SIGHUP, drain on SIGTERM."""

import asyncio
import gc
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import grpc
import pyarrow as pa
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cellfeed_proto import limits
from cellfeed_proto.channel import SERVER_OPTIONS, SERVICE
from cellfeed_proto.errors import Error
from cellfeed_proto.report import progress
from cellfeed_server.config.settings import Config, DatasetConfig
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.service import access, host
from cellfeed_server.service.metrics import serve_metrics
from cellfeed_server.service.servicer import Feed, Gate
from cellfeed_server.service.threads import in_thread
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.store import Store

log = logging.getLogger("cellfeed")


def run(load: Callable[[], Config], parent: int | None) -> None:
    """Serves until told to stop, or until process `parent` is no longer this one's parent."""
    host.tune_allocator()
    # Arrow's own allocator would keep a second store of freed memory, outside the one that is tuned and trimmed.
    pa.set_memory_pool(pa.system_memory_pool())
    gc.freeze()  # So that no later collection walks the libraries' objects while it holds the GIL.
    uvloop.run(_Server(load, parent).serve())


class _Server:
    def __init__(self, load: Callable[[], Config], parent: int | None) -> None:
        self._load, self._parent, self._config = load, parent, load()
        settings, tokens = self._config.server, access.Tokens(self._config.server.token_file)
        if tokens.required and not len(tokens):
            raise Error(f"{settings.token_file or access.TOKENS_VARIABLE} lists no token; write one on each line")
        if settings.cache_size is not None and settings.cache_dir is None:
            raise Error("--cache-size limits the disk cache; give its folder with --cache-dir")
        self._loopback, self._credentials = access.check_listen(settings, tokens), access.credentials(settings)
        disk = None
        if settings.cache_dir is not None:
            size = host.default_cache_size(settings.cache_dir) if settings.cache_size is None else settings.cache_size
            disk = Disk(settings.cache_dir, int(size))
        self._feed = Feed(Store(int(settings.memory or host.default_memory()), disk, settings.threads), tokens)
        self._retired: list[Dataset] = []

    async def serve(self) -> None:
        settings, feed, loop = self._config.server, self._feed, asyncio.get_running_loop()
        self._stop, self._reload = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload.set)

        server = grpc.aio.server(
            interceptors=[Gate(feed)], options=SERVER_OPTIONS, maximum_concurrent_rpcs=2 * limits.STREAMS
        )
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        server.add_generic_rpc_handlers([feed.handler()])
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

        async def report(serving: bool) -> None:
            for service in ("", SERVICE):
                await checks.set(
                    service, getattr(health_pb2.HealthCheckResponse, "SERVING" if serving else "NOT_SERVING")
                )

        try:
            if self._credentials is None:
                port = server.add_insecure_port(settings.listen)
            else:
                port = server.add_secure_port(settings.listen, self._credentials)
        except RuntimeError:
            raise Error(f"cannot listen on {settings.listen}; choose another address with --listen") from None
        metrics = settings.metrics and serve_metrics(settings.metrics, feed.readings)
        servers = [server]
        if settings.health is not None:
            access.check_free(access.side_address(settings.health), "--health")
            servers.append(grpc.aio.server(options=SERVER_OPTIONS))
            health_pb2_grpc.add_HealthServicer_to_server(checks, servers[-1])
            servers[-1].add_insecure_port(access.side_address(settings.health))
        await report(False)
        await asyncio.gather(*(one.start() for one in servers))
        tasks = [asyncio.ensure_future(task) for task in (self._stop.wait(), self._keep_house())]
        try:
            opening = in_thread(
                lambda: {name: self._open(name, entry) for name, entry in self._config.datasets.items()}
            )
            await asyncio.wait([opening, tasks[0]], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not self._stop.is_set():
                feed.datasets, feed.closed = opening.result(), None
                await report(True)
                self._announce(f"{settings.listen.rpartition(':')[0]}:{port}", metrics)
                tasks.append(asyncio.ensure_future(self._reload_when_asked()))
                await self._stop.wait()
                await report(False)
                await self._drain()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*(one.stop(None) for one in servers))

    def _open(self, name: str, config: DatasetConfig) -> Dataset:
        with progress(f"opening {name}") as advance:
            return Dataset(name, config, self._feed.store, advance)

    def _announce(self, address: str, metrics: str | None) -> None:
        feed = self._feed
        for dataset in feed.datasets.values():
            _log_dataset(dataset)
        if feed.tokens.required and self._credentials is None and not self._loopback:
            log.warning("tokens cross the network unencrypted; set --tls-cert and --tls-key")
        log.info("serving", extra={"address": address, "memory": feed.store.memory.limit, "metrics": metrics})
        print(f"listening on {address}", flush=True)
        if metrics:
            print(f"metrics on {metrics}", flush=True)

    async def _drain(self) -> None:
        self._feed.closed = "the server is shutting down"
        log.info("draining", extra={"streams": len(self._feed.streams.open)})
        self._stop.clear()  # A second signal ends the wait.
        deadline = time.monotonic() + self._config.server.drain
        while self._feed.streams.open and time.monotonic() < deadline and not self._stop.is_set():
            await asyncio.sleep(0.05)

    async def _keep_house(self) -> None:
        feed, quiet_for = self._feed, 0
        while True:
            await asyncio.sleep(1)
            if self._parent is not None and os.getppid() != self._parent:
                self._stop.set()
            feed.streams.tick()
            feed.interrupt_outdated()
            quiet_for = 0 if feed.streams.open else quiet_for + 1
            if self._retired:
                await in_thread(self._free_retired)
            if quiet_for == 2:
                await in_thread(host.return_memory)

    def _free_retired(self) -> None:
        memory = self._feed.store.memory
        for dataset in list(self._retired):
            tracks = list(dataset.tracks.values())
            with memory.lock:
                for track in tracks:
                    memory.forget(track)
                if not any(track in memory.tracks or track.users for track in tracks):
                    self._retired.remove(dataset)

    async def _reload_when_asked(self) -> None:
        while await self._reload.wait():
            self._reload.clear()
            try:
                await self._reload_now()
            except Exception as error:
                log.error("reload failed", extra={"cause": str(error)}, exc_info=not isinstance(error, Error))

    async def _reload_now(self) -> None:
        """Tokens come first and apart, so that one can be revoked while a dataset is broken."""
        feed, settings = self._feed, self._config.server
        try:
            feed.tokens = await in_thread(lambda: access.Tokens(settings.token_file))
            feed.interrupt_outdated()
        except Error as error:
            log.error("tokens not reloaded", extra={"cause": str(error)})
        config, datasets = await in_thread(self._load), {}
        if config.server != settings:
            log.warning("server settings take effect only on a restart")
        for name, entry in config.datasets.items():
            with suppress(KeyError):
                datasets[name] = feed.datasets[name]
            try:
                fresh = await in_thread(lambda: self._open(name, entry))  # noqa: B023  (awaited at once)
            except Error as error:
                log.error("dataset not reloaded", extra={"dataset": name, "cause": str(error)})
                continue
            if name not in datasets or datasets[name].version != fresh.version:
                _log_dataset(fresh)
                datasets[name] = fresh
        self._retired += [dataset for name, dataset in feed.datasets.items() if datasets.get(name) is not dataset]
        feed.datasets = datasets
        feed.interrupt_outdated()
        log.info("reloaded", extra={"datasets": list(datasets), "tokens": len(feed.tokens)})


def _log_dataset(dataset: Dataset) -> None:
    about = {"dataset": dataset.name}
    log.info("dataset opened", extra={**about, "cells": dataset.n_cells, "fingerprint": dataset.fingerprint})
    for note in dataset.notes:
        if not note.text.startswith("left out"):
            log.warning(note.text, extra=about)
