"""The RPCs. Exceptions become status codes here and nowhere else."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from cellfeed_proto import frames, limits
from cellfeed_proto.channel import FAULT, PROTOCOL, SERVICE
from cellfeed_proto.errors import (
    DataError,
    Denied,
    Error,
    Exhausted,
    NotFound,
    StorageFault,
    Unavailable,
    nearest,
    short,
    some,
)
from cellfeed_proto.findings import check_codes, refuse
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.checks.describe import describe
from cellfeed_server.checks.overlap import count_shared
from cellfeed_server.checks.review import (
    Review,
    allowed_codes,
    review_ahead,
    review_reading,
    review_stream,
    review_table,
)
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.served import ABOUT_OTHER_FILES, Served
from cellfeed_server.owners import Cancelled
from cellfeed_server.query import sums, tables
from cellfeed_server.query.genes import presence
from cellfeed_server.query.resolved import Resolved, about, resolve
from cellfeed_server.service import stream
from cellfeed_server.service.access import Tokens, bearer
from cellfeed_server.service.activity import Activity
from cellfeed_server.service.caller import Caller
from cellfeed_server.service.host import CompilerWatch
from cellfeed_server.service.meetings import Meetings
from cellfeed_server.service.metrics import Reading
from cellfeed_server.service.outlet import Rings
from cellfeed_server.store.store import Store

log = logging.getLogger("cellfeed")
_LIMITS = ("storage", "server CPU", "network", "trainer")
_STATUS_BYTES = 2000  # A status travels in HTTP/2 headers, which clients cap at a few kilobytes.
_TABLES = {
    pb.FetchRequest.OBS: tables.obs,
    pb.FetchRequest.VAR: tables.var,
    pb.FetchRequest.PRESENCE: lambda dataset, request, work: presence(dataset, request.query, work),
    pb.FetchRequest.NAMED: tables.named_cells,
    pb.FetchRequest.SAMPLE: tables.sample,
    pb.FetchRequest.COUNTS: tables.counts,
}
_CODES: list[tuple[type[Exception], Any]] = [
    (Unavailable, grpc.StatusCode.UNAVAILABLE),
    (NotFound, grpc.StatusCode.NOT_FOUND),
    (Denied, grpc.StatusCode.PERMISSION_DENIED),
    (Exhausted, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (DataError, grpc.StatusCode.FAILED_PRECONDITION),
    (Error, grpc.StatusCode.INVALID_ARGUMENT),
]


def _sendable(reply: bytes) -> bytes:
    limits.within("the size of a reply", len(reply), limits.MESSAGE_BYTES, "ask for fewer genes, labels or columns")
    return reply


def _review(resolved: Resolved, query: pb.Query, digests: Mapping[str, str], caller: Caller) -> Review:
    """Prepare gives digests only for a query that passed its review, which a job then keeps through reloads."""
    return review_reading(resolved, query) if digests else review_stream(resolved, query, caller.work)


class Service:
    """Each method runs on its call's own thread. `datasets` and `tokens` are replaced whole, never changed."""

    def __init__(self, store: Store, tokens: Tokens) -> None:
        self.store, self.tokens, self.activity = store, tokens, Activity(store.budget)
        self.datasets: dict[str, Served] = {}
        self.closed: str | None = "the server is starting"
        self.errors = 0
        self.rings = Rings()
        self._compiler = CompilerWatch()
        self._meetings, self._reports = Meetings(), ThreadPoolExecutor(1, "report")

    def handler(self) -> Any:
        methods = pb.DESCRIPTOR.services_by_name["Feed"].methods
        return grpc.method_handlers_generic_handler(SERVICE, {method.name: self._handler(method) for method in methods})

    def _handler(self, method: Any) -> Any:
        """Streaming methods yield serialised responses, and the others return a message."""
        answer, request_type = getattr(self, f"_{method.name.lower()}"), getattr(pb, method.input_type.name)

        def unary(data: bytes, context: Any) -> bytes:
            with self._call(method, context) as caller:
                return _sendable(answer(request_type.FromString(data), caller).SerializeToString())

        def streaming(data: bytes, context: Any) -> Iterator[bytes]:
            with self._call(method, context) as caller, closing(answer(request_type.FromString(data), caller)) as sent:
                yield from map(_sendable, sent)

        def both_ways(messages: Iterator[bytes], context: Any) -> Iterator[bytes]:
            requests = map(request_type.FromString, messages)
            with self._call(method, context) as caller, closing(answer(requests, caller)) as sent:
                yield from map(_sendable, sent)

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(both_ways)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming)
        if method.name == "Report":
            # Every stream reports each second. Starting a thread for each would hold up gRPC's one polling thread.
            unary.experimental_thread_pool = self._reports  # type: ignore[attr-defined]
        return grpc.unary_unary_rpc_method_handler(unary)

    @contextmanager
    def _call(self, method: Any, context: Any) -> Iterator[Caller]:
        caller = Caller(bearer(context.invocation_metadata()), context.peer(), context.cancel)
        if not context.add_callback(caller.work.stop.set):
            caller.work.stop.set()
        if self.closed is not None and method.name not in ("Status", "Report"):
            if not self.datasets and self._compiler.is_busy:
                context.set_trailing_metadata([(FAULT, "compiling")])
            context.abort(grpc.StatusCode.UNAVAILABLE, self.closed)
        try:
            yield caller
            return
        except (Cancelled, grpc.RpcError):
            code, message = grpc.StatusCode.UNAVAILABLE, "the call was cancelled"
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"the request is not a {method.input_type.name}"
        except Error as error:
            if isinstance(error, StorageFault):
                context.set_trailing_metadata([(FAULT, "storage")])
            code, message = next(code for kind, code in _CODES if isinstance(error, kind)), str(error)
        except Exception:
            log.exception("internal error", extra={"call": method.name})
            context.set_trailing_metadata([(FAULT, "internal")])
            code, message = grpc.StatusCode.INTERNAL, "the server met an internal error; its log has the details"
        message = message.encode(errors="replace")[:_STATUS_BYTES].decode(errors="ignore")
        if code != grpc.StatusCode.UNAVAILABLE:
            self.errors += 1
            log.warning("call refused", extra={"call": method.name, "code": code.name, "cause": message})
        context.abort(code, message)

    def interrupt_outdated(self) -> None:
        """Makes the streams that a reload affects ask again, and so meet the checks on a new stream."""
        for meter in self.activity.streams():
            name = meter.dataset.name
            served = self.datasets.get(name)
            is_current = served is not None and served.dataset is meter.caller.served
            if not is_current or not self.tokens.allows(meter.caller.token, name):
                meter.interrupted = "the server's datasets or tokens were reloaded"

    def _visible(self, caller: Caller) -> dict[str, Served]:
        return {name: dataset for name, dataset in self.datasets.items() if self.tokens.allows(caller.token, name)}

    def _served(self, name: str, caller: Caller) -> Served:
        visible = self._visible(caller)
        if name in visible or (not name and len(visible) == 1):
            return visible[name or next(iter(visible))]
        # The same answer whether or not it exists, so that a token cannot list what it does not cover.
        if not visible or (name and not self.tokens.allows(caller.token, name)):
            wanted = f"dataset {short(name)}" if name else "any dataset here"
            raise Denied(f"the token does not cover {wanted}; ask the server's operator for one that does")
        if not name:
            raise Error(f"the server has several datasets ({some(visible, 12)}); name one")
        raise NotFound(f"there is no dataset {short(name)}; {nearest(name, visible)}")

    def _untouched(self, served: Served) -> Dataset:
        """It is served afresh if one of its files has been touched. Its streams then ask again, as after a reload."""
        with about(served.dataset):
            if served.reopen():
                self.interrupt_outdated()
                log.info("dataset reopened", extra={"dataset": served.name})
        return served.dataset

    def _dataset_of(self, query: pb.Query, caller: Caller) -> Generator[bytes, None, Dataset]:
        """That of the sources which a query keeps to. They are taken out of it, so that equal queries share work."""
        served = self._served(query.dataset, caller)
        caller.dataset_name = served.name
        check_codes(query.allow)
        ids, marks = list(query.kept_sources), query.kept_marks
        query.ClearField("kept_sources")
        query.ClearField("kept_marks")
        if served.touched:
            yield from caller.wait_for(partial(self._untouched, served))
        whole = caller.served = served.dataset
        if ids or query.selection.sources:
            query.allow.extend(ABOUT_OTHER_FILES)
        if not ids:
            return whole
        with about(whole):
            return (yield from caller.wait_for(lambda: served.keeping_to(whole, ids, marks, caller.work)))

    def _list(self, request: pb.ListRequest, caller: Caller) -> pb.ListResponse:
        response = pb.ListResponse(protocol=PROTOCOL)
        for name, served in self._visible(caller).items():
            dataset = served.dataset
            sizes = {"n_cells": dataset.n_cells, "n_genes": dataset.n_genes, "n_sources": len(dataset.members)}
            response.datasets.append(pb.ListResponse.Entry(name=name, fingerprint=dataset.fingerprint, **sizes))
        return response

    def _describe(self, request: pb.DescribeRequest, caller: Caller) -> pb.DescribeResponse:
        dataset = self._untouched(self._served(request.dataset, caller))
        with about(dataset):
            return describe(dataset)

    def _fetch(self, request: pb.FetchRequest, caller: Caller) -> Iterator[bytes]:
        dataset = yield from self._dataset_of(request.query, caller)
        work = caller.work
        if request.table not in _TABLES:
            raise Error(f"this server has no table of kind {request.table}; upgrade it")
        pieces = _TABLES[request.table](dataset, request, work)
        yield from self._send_table(dataset, pieces, partial(review_table, dataset, request, work), caller)

    def _sum(self, request: pb.SumRequest, caller: Caller) -> Iterator[bytes]:
        dataset = yield from self._dataset_of(request.query, caller)

        def review() -> Review:
            return _review(resolve(dataset, request.query, caller.work), request.query, request.digests, caller)

        yield from self._send_table(dataset, sums.sums(dataset, request, caller.work), review, caller)

    def _send_table(
        self, dataset: Dataset, pieces: Iterator[Any], make_review: Callable[[], Review], caller: Caller
    ) -> Iterator[bytes]:
        """Makes the pieces between heartbeats. Findings go first, and again after any piece that brought new ones."""

        def tell(review: Review) -> Iterator[pb.FetchResponse]:
            found = review.findings()
            messages = [finding.message() for finding in found]
            yield pb.FetchResponse(dataset=dataset.name, numbering=dataset.numbering, findings=messages)
            refuse(found)

        def responses() -> Iterator[pb.FetchResponse]:
            dataset.check()
            review, known = make_review(), dataset.findings_found
            yield from tell(review)
            for table in pieces:
                if known != (known := dataset.findings_found):
                    yield from tell(review)
                yield pb.FetchResponse(table=frames.table_bytes(table), progress=caller.progress())

        remaining = responses()
        with about(dataset):
            while (
                response := (yield from caller.wait_for(lambda: next(remaining, None), pb.FetchResponse))
            ) is not None:
                yield response.SerializeToString()

    def _prepare(self, request: pb.PrepareRequest, caller: Caller) -> Iterator[bytes]:
        dataset = yield from self._dataset_of(request.query, caller)

        def prepare() -> bytes:
            resolved = resolve(dataset, request.query, caller.work)
            review, prepared = review_stream(resolved, request.query, caller.work), resolved.prepared(request.replicas)
            found = review.findings()
            prepared.findings.extend(finding.message() for finding in found)
            prepared.allowed.extend(sorted(review.allowed))
            prepared.scales.extend(review.scales)
            if any(finding.is_refusal for finding in found):
                prepared.ClearField("digests")
            return pb.PrepareResponse(prepared=prepared).SerializeToString()

        with about(dataset):
            yield (yield from caller.wait_for(prepare, pb.PrepareResponse))

    def _take(self, requests: Iterator[pb.TakeRequest], caller: Caller) -> Iterator[bytes]:
        if (first := next(requests, None)) is not None:
            first.stream.ClearField("runs")
            yield from self._stream(first.stream, caller, chain([first], requests))

    def _stream(
        self, request: pb.StreamRequest, caller: Caller, lists: Iterator[pb.TakeRequest] | None = None
    ) -> Iterator[bytes]:
        dataset = self._served(request.query.dataset, caller).dataset
        if (
            request.can_list_sources
            and not request.query.kept_sources
            and request.digests["data"] != dataset.fingerprint
        ):
            yield pb.StreamResponse(wants_sources=True).SerializeToString()
            return
        dataset = yield from self._dataset_of(request.query, caller)
        with about(dataset):
            due = stream.check_request(request)
            query = yield from caller.wait_for(lambda: resolve(dataset, request.query, caller.work))
            review = yield from caller.wait_for(lambda: _review(query, request.query, request.digests, caller))
            with self.rings.ring_for(request.neighbour) as ring:
                yield from stream.responses(query, review, request, due, caller, self.activity, ring, lists)

    def _warm(self, request: pb.WarmRequest, caller: Caller) -> Iterator[bytes]:
        dataset = yield from self._dataset_of(request.query, caller)
        with about(dataset):
            cached = yield from caller.wait_for(
                lambda: tables.warm(dataset, request.query, request.part, caller.work), pb.WarmResponse
            )
            yield from caller.wait_for(lambda: review_ahead(dataset, request.query, caller.work), pb.WarmResponse)
        yield pb.WarmResponse(progress=caller.progress(), cached_cells=cached).SerializeToString()

    def _overlap(self, request: pb.OverlapRequest, caller: Caller) -> Iterator[bytes]:
        sides = []
        whole = self._served(request.one.dataset, caller)
        for query in (request.one, request.other):
            dataset = yield from self._dataset_of(query, caller)
            with about(dataset):
                sides.append((yield from caller.wait_for(partial(resolve, dataset, query, caller.work))))
        with_copies = "same_cells" not in allowed_codes(sides[0].dataset, request.one)
        shared = yield from caller.wait_for(
            partial(count_shared, whole.dataset, sides[0], sides[1], with_copies, caller.work)
        )
        yield pb.OverlapResponse(shared_cells=shared).SerializeToString()

    def _status(self, request: pb.StatusRequest, caller: Caller) -> pb.StatusResponse:
        visible, counters = self._visible(caller), Counter[str]()
        for name, dataset, value in self.readings():
            if dataset is None or dataset in visible:
                counters[name] += value  # type: ignore[assignment]
        jobs = [job for job in self.activity.statuses() if job.dataset in visible]
        earlier = [job for job in self.activity.earlier_statuses() if job.dataset in visible]
        return pb.StatusResponse(jobs=jobs, earlier_jobs=earlier, counters=counters)

    def _report(self, request: pb.ReportRequest, caller: Caller) -> pb.ReportResponse:
        # It may be starting, and the report be of a stream from before the restart.
        if not self.datasets or not request.ByteSize():
            return pb.ReportResponse(compiling=self._compiler.is_busy)
        name = self._served(request.dataset, caller).name
        if request.limit not in _LIMITS:
            raise Error(f"limit {short(request.limit)} is unknown; {nearest(request.limit, _LIMITS)}")
        limits.within("the epoch", request.epoch, limits.EPOCHS)
        limits.within("the position", request.reached, limits.POSITION)
        self.activity.report(name, request)
        self._meetings.report(name, request)
        return pb.ReportResponse()

    def _meet(self, request: pb.MeetRequest, caller: Caller) -> pb.MeetResponse:
        return self._meetings.meet(self._served(request.dataset, caller).name, request)

    def readings(self) -> Iterator[Reading]:
        traffics, streams = self.activity.by_dataset()
        for name, served in self.datasets.items():
            traffic, tally = traffics[name], served.caches.tally
            values = {
                "source_bytes": served.caches.usage.meter.total,
                "ram_hits": tally.ram,
                "disk_hits": tally.disk,
                "misses": tally.source,
                "sent_cells": traffic.cells,
                "sent_bytes": traffic.bytes,
                "storage_wait_seconds": traffic.storage,
                "cpu_wait_seconds": traffic.cpu,
                "send_wait_seconds": traffic.sending,
                "streams": streams[name],
            }
            yield from ((metric, name, value) for metric, value in values.items())
        store = self.store
        budget, disk = store.budget, store.disk
        yield from [
            ("memory_limit_bytes", None, budget.limit),
            ("ram_cache_bytes", None, budget.cached),
            ("reserved_bytes", None, budget.for_streams),
            ("disk_cache_bytes", None, disk.used if disk else 0),
            ("disk_cache_limit_bytes", None, disk.limit if disk else 0),
            ("disk_cache_faults", None, store.level.faults if store.level else 0),
            ("scratch_bytes", None, store.scratch.used if store.scratch else 0),
            ("errors", None, self.errors),
        ]
