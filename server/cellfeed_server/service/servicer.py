"""The RPCs. Exceptions become status codes here and nowhere else."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from cellfeed_proto import frames
from cellfeed_proto.channel import SERVICE
from cellfeed_proto.errors import DataError, Denied, Error, Exhausted, NotFound, Unavailable, nearest, short, some
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset, Work
from cellfeed_server.query import tables
from cellfeed_server.query.describe import describe
from cellfeed_server.query.resolved import about, resolve
from cellfeed_server.service.access import Tokens, bearer
from cellfeed_server.service.metrics import Reading
from cellfeed_server.service.stream import Retry
from cellfeed_server.service.streams import Streams, checked
from cellfeed_server.service.threads import beating, in_thread
from cellfeed_server.store.store import Store

log = logging.getLogger("cellfeed")
Result = TypeVar("Result")
_LIMITS = ("storage", "server CPU", "network", "trainer")
_CODES: list[tuple[type[Exception], Any]] = [
    (Retry, grpc.StatusCode.UNAVAILABLE),
    (Unavailable, grpc.StatusCode.UNAVAILABLE),
    (NotFound, grpc.StatusCode.NOT_FOUND),
    (Denied, grpc.StatusCode.PERMISSION_DENIED),
    (Exhausted, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (DataError, grpc.StatusCode.FAILED_PRECONDITION),
    (Error, grpc.StatusCode.INVALID_ARGUMENT),
]


class _Gone(Exception):
    """The client has left."""


@dataclass
class Call:
    token: str | None
    context: Any

    async def write(self, message: Any) -> None:
        try:
            await self.context.write(message if isinstance(message, bytes) else message.SerializeToString())
        except Exception:
            raise _Gone from None

    async def work(self, function: Callable[[], Result], work: Work, kind: Any = None) -> Result:
        """Runs in a thread until done or the client leaves. Heartbeats are of `kind`, with the progress made."""

        def beat() -> Awaitable[None]:
            return self.write(b"" if kind is None else kind(progress=pb.Progress(done=work.done, total=work.total)))

        try:
            return await beating(in_thread(function), beat)
        except BaseException:
            work.stop.set()
            raise


class Gate(grpc.aio.ServerInterceptor):
    """Lets only health checks through without a known token."""

    def __init__(self, feed: "Feed") -> None:
        self._feed = feed

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        if details.method.startswith("/grpc.health.v1.") or self._feed.tokens.knows(
            bearer(details.invocation_metadata)
        ):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: Any) -> None:
        self._feed.errors += 1
        message = "the token is missing or unknown; set CELLFEED_TOKEN, or pass Connection(address, token=...)"
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)


class Feed:
    def __init__(self, store: Store, tokens: Tokens) -> None:
        self.store, self.tokens, self.streams = store, tokens, Streams(store)
        self.datasets: dict[str, Dataset] = {}
        self.closed: str | None = "the server is starting"
        self.errors = 0

    def handler(self) -> Any:
        handlers = {}
        for method in pb.DESCRIPTOR.services_by_name["Feed"].methods:
            behaviour = self._guarded(method.name, getattr(pb, method.input_type.name))
            kind = (
                grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )
            handlers[method.name] = kind(behaviour)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _guarded(self, name: str, request_type: Any) -> Callable[[bytes, Any], Awaitable[bytes | None]]:
        method = getattr(self, f"_{name.lower()}")

        async def behaviour(data: bytes, context: Any) -> bytes | None:
            try:
                if self.closed is not None and name not in ("Status", "Report"):
                    raise Retry(self.closed)
                response = await method(
                    request_type.FromString(data), Call(bearer(context.invocation_metadata()), context)
                )
                return None if response is None else response.SerializeToString()
            except _Gone:
                return None
            except DecodeError:
                code, message = grpc.StatusCode.INVALID_ARGUMENT, f"the request is not a {request_type.__name__}"
            except (Error, Retry) as error:
                code, message = next(code for kind, code in _CODES if isinstance(error, kind)), str(error)
            except Exception:
                log.exception("internal error", extra={"call": name})
                code, message = grpc.StatusCode.INTERNAL, "the server met an internal error; its log has the details"
            # A status travels in HTTP/2 headers, which clients cap at a few kilobytes.
            message = message.encode(errors="replace")[:2000].decode(errors="ignore")
            if code != grpc.StatusCode.UNAVAILABLE:
                self.errors += 1
                log.warning("call refused", extra={"call": name, "code": code.name, "cause": message})
            await context.abort(code, message)
            return None

        return behaviour

    def interrupt_outdated(self) -> None:
        """Makes the streams that a reload affects ask again, and so meet the checks on a new stream."""
        for stream in self.streams.open:
            dataset = stream.job.resolved.dataset
            if self.datasets.get(dataset.name) is not dataset or not self.tokens.allows(stream.token, dataset.name):
                stream.interrupted = "the server's datasets or tokens were reloaded"

    def _visible(self, call: Call) -> dict[str, Dataset]:
        return {name: dataset for name, dataset in self.datasets.items() if self.tokens.allows(call.token, name)}

    def _dataset(self, name: str, call: Call) -> Dataset:
        visible = self._visible(call)
        if name in visible or (not name and len(visible) == 1):
            return visible[name or next(iter(visible))]
        # The same answer whether or not it exists, so that a token cannot list what it does not cover.
        if not visible or (name and not self.tokens.allows(call.token, name)):
            wanted = f"dataset {short(name)}" if name else "any dataset here"
            raise Denied(f"the token does not cover {wanted}; ask the server's operator for one that does")
        if not name:
            raise Error(f"the server has several datasets ({some(visible, 12)}); name one")
        raise NotFound(f"there is no dataset {short(name)}; {nearest(name, visible)}")

    async def _list(self, request: pb.ListRequest, call: Call) -> pb.ListResponse:
        response = pb.ListResponse()
        for name, dataset in self._visible(call).items():
            sizes = {"n_cells": dataset.n_cells, "n_genes": dataset.n_genes, "n_sources": len(dataset.members)}
            response.datasets.append(pb.ListResponse.Entry(name=name, fingerprint=dataset.fingerprint, **sizes))
        return response

    async def _describe(self, request: pb.DescribeRequest, call: Call) -> pb.DescribeResponse:
        dataset = self._dataset(request.dataset, call)
        with about(dataset):
            return await in_thread(lambda: describe(dataset))

    async def _fetch(self, request: pb.FetchRequest, call: Call) -> None:
        dataset, work = self._dataset(request.query.dataset, call), Work()
        kinds = {
            pb.FetchRequest.OBS: tables.obs,
            pb.FetchRequest.VAR: tables.var,
            pb.FetchRequest.GENE_STATS: tables.gene_stats,
        }
        if request.table not in kinds:
            raise Error(f"this server has no table of kind {request.table}; upgrade it")

        def pieces() -> Iterator[bytes]:
            dataset.check()
            yield from map(frames.table_bytes, kinds[request.table](dataset, request.query, work))

        remaining = pieces()
        with about(dataset):
            while piece := await call.work(lambda: next(remaining, None), work, pb.FetchResponse):
                await call.write(pb.FetchResponse(table=piece, progress=pb.Progress(done=work.done, total=work.total)))
            found = await call.work(lambda: tables.warnings(dataset, request, work), work, pb.FetchResponse)
        await call.write(pb.FetchResponse(warnings=[f"dataset {dataset.name!r}: {warning}" for warning in found]))

    async def _prepare(self, request: pb.PrepareRequest, call: Call) -> None:
        dataset, work = self._dataset(request.query.dataset, call), Work()

        def prepare() -> bytes:
            return pb.PrepareResponse(
                prepared=resolve(dataset, request.query, work).prepared(request.replicas)
            ).SerializeToString()

        with about(dataset):
            await call.write(await call.work(prepare, work, pb.PrepareResponse))

    async def _stream(self, request: pb.StreamRequest, call: Call) -> None:
        dataset, work = self._dataset(request.query.dataset, call), Work()
        with about(dataset):
            cursor = checked(request)
            resolved = await call.work(lambda: resolve(dataset, request.query, work), work)
            await self.streams.serve(resolved, request, cursor, call.token, call.write)

    async def _warm(self, request: pb.WarmRequest, call: Call) -> None:
        dataset, work = self._dataset(request.query.dataset, call), Work()
        with about(dataset):
            cached = await call.work(
                lambda: tables.warm(dataset, request.query, request.part, work), work, pb.WarmResponse
            )
        await call.write(pb.WarmResponse(progress=pb.Progress(done=work.done, total=work.total), cached_cells=cached))

    async def _status(self, request: pb.StatusRequest, call: Call) -> pb.StatusResponse:
        visible, counters = self._visible(call), Counter[str]()
        for name, dataset, value in self.readings():
            if dataset is None or dataset in visible:
                counters[name] += value  # type: ignore[assignment]
        jobs = [job.status() for job in self.streams.jobs.values() if job.resolved.dataset.name in visible]
        return pb.StatusResponse(jobs=jobs, counters=counters)

    async def _report(self, request: pb.ReportRequest, call: Call) -> pb.ReportResponse:
        name = self._dataset(request.dataset, call).name
        if request.limit not in _LIMITS:
            raise Error(f"limit {short(request.limit)} is unknown; {nearest(request.limit, _LIMITS)}")
        for job in self.streams.jobs.values():
            if request.instance in job.instances and job.resolved.dataset.name == name:
                job.reported = request.limit, time.monotonic()
        return pb.ReportResponse()

    def readings(self) -> Iterator[Reading]:
        """Safe from any thread."""
        streams = Counter(stream.job.resolved.dataset.name for stream in list(self.streams.open))
        for name, dataset in list(self.datasets.items()):
            traffic, tally = self.streams.traffic[name], dataset.tally
            values = {
                "source_bytes": dataset.bytes_read,
                "ram_hits": tally.ram,
                "disk_hits": tally.disk,
                "misses": tally.source,
                "sent_cells": traffic.cells,
                "sent_bytes": traffic.bytes,
                "storage_wait_seconds": traffic.seconds[0],
                "cpu_wait_seconds": traffic.seconds[1],
                "send_wait_seconds": traffic.seconds[2],
                "streams": streams[name],
            }
            yield from ((metric, name, value) for metric, value in values.items())
        memory, disk = self.store.memory, self.store.disk
        yield from [
            ("memory_limit_bytes", None, memory.limit),
            ("ram_cache_bytes", None, memory.cached),
            ("reserved_bytes", None, memory.reserved + memory.frames),
            ("disk_cache_bytes", None, disk.used if disk else 0),
            ("disk_cache_limit_bytes", None, disk.limit if disk else 0),
            ("disk_cache_faults", None, disk.faults if disk else 0),
            ("errors", None, self.errors),
        ]
