"""The counters over HTTP, for Prometheus. Anyone who reaches the port may read them, so datasets go by number."""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from socketserver import ThreadingTCPServer

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cellfeed_proto.errors import Error
from cellfeed_server.service.access import side_address, split_address
from cellfeed_server.service.metrics import COUNTERS, GAUGES, Reading
from cellfeed_server.service.peers import SocketEnd, user_at

Read = Callable[[], Iterable[Reading]]


class _Readings(Collector):
    def __init__(self, read: Read, named: bool) -> None:
        self._read, self._named = read, named

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        shown: dict[str, str] = {}
        for name, dataset, value in self._read():
            if name not in families:
                kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
                labels = [] if dataset is None else ["dataset"]
                families[name] = kind(f"cellfeed_{name}", (COUNTERS | GAUGES)[name], labels=labels)
            if dataset is not None and dataset not in shown:
                shown[dataset] = dataset if self._named else str(len(shown) + 1)
            families[name].add_metric([] if dataset is None else [shown[dataset]], value)
        yield from families.values()


def _registry(read: Read, named: bool) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Readings(read, named))
    ProcessCollector(registry=registry)
    return registry


def serve_metrics(address: str, read: Read, names_are_public: bool) -> str:
    """Starts the HTTP server in threads of its own, and returns its address. The server's own user sees names."""
    host, port = split_address(side_address(address), "--metrics")
    for_own_user, for_others = _registry(read, True), _registry(read, names_are_public)

    class Scrape(MetricsHandler):
        def do_GET(self) -> None:
            user = user_at(SocketEnd.of(*self.client_address[:2]), SocketEnd.of(*self.connection.getsockname()[:2]))
            self.registry = for_own_user if user == os.geteuid() else for_others
            super().do_GET()

    class MetricsServer(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *details: object) -> None:
            """A scraper that hangs up must not put a traceback among the log's JSON."""

    try:
        server = MetricsServer((host, port), Scrape)
    except OSError as error:
        raise Error(f"cannot serve metrics on {address}: {error.strerror}; choose another with --metrics") from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return f"{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
