"""The counters over HTTP, for Prometheus."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cellfeed_proto.errors import Error
from cellfeed_server.service.access import side_address, split_address
from cellfeed_server.service.metrics import COUNTERS, GAUGES, Reading


class _Readings(Collector):
    def __init__(self, read: Callable[[], Iterable[Reading]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for name, dataset, value in self._read():
            if name not in families:
                kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
                labels = [] if dataset is None else ["dataset"]
                families[name] = kind(f"cellfeed_{name}", (COUNTERS | GAUGES)[name], labels=labels)
            families[name].add_metric([] if dataset is None else [dataset], value)
        yield from families.values()


def serve_metrics(address: str, read: Callable[[], Iterable[Reading]]) -> str:
    """Starts the HTTP server in threads of its own, and returns its address."""
    host, port = split_address(side_address(address), "--metrics")
    registry = CollectorRegistry()
    registry.register(_Readings(read))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise Error(f"cannot serve metrics on {address}: {error.strerror}; choose another with --metrics") from None
    return f"{f'[{host}]' if ':' in host else host}:{server.server_port}"
