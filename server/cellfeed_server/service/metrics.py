"""The server's counters, for Status and for Prometheus."""

from collections.abc import Callable, Iterable, Iterator

from cellfeed_proto.errors import Error
from cellfeed_server.service.access import side_address, split_address

Reading = tuple[str, str | None, float]  # A metric, its dataset if it has one, and its value.

COUNTERS = {
    "source_bytes": "Matrix and obsm bytes read from the sources",
    "ram_hits": "Rows found in RAM",
    "disk_hits": "Rows found in the disk cache or in scratch",
    "misses": "Rows read from the sources",
    "sent_cells": "Cells sent",
    "sent_bytes": "Bytes of frames sent",
    "storage_wait_seconds": "Time that streams waited for rows to be read and decoded",
    "cpu_wait_seconds": "Time that streams waited for frames to be built",
    "send_wait_seconds": "Time that streams waited for the network or the trainer",
    "disk_cache_faults": "Failed writes and damaged reads in the disk cache or in scratch",
    "errors": "Calls that ended in an error",
}
GAUGES = {
    "streams": "Open streams",
    "memory_limit_bytes": "The memory budget",
    "ram_cache_bytes": "Memory in cached pages",
    "reserved_bytes": "Memory in windows and frames",
    "disk_cache_bytes": "Size of the disk cache",
    "disk_cache_limit_bytes": "Limit of the disk cache",
    "scratch_bytes": "Rows kept in scratch so that they are not read again",
}


def serve_metrics(address: str, read: Callable[[], Iterable[Reading]]) -> str:
    """Starts the HTTP server in threads of its own, and returns its address."""
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

    class Readings(Collector):
        def collect(self) -> Iterator[Metric]:
            families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
            for name, dataset, value in read():
                if name not in families:
                    kind = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
                    labels = [] if dataset is None else ["dataset"]
                    families[name] = kind(f"cellfeed_{name}", (COUNTERS | GAUGES)[name], labels=labels)
                families[name].add_metric([] if dataset is None else [dataset], value)
            yield from families.values()

    host, port = split_address(side_address(address), "--metrics")
    registry = CollectorRegistry()
    registry.register(Readings())
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise Error(f"cannot serve metrics on {address}: {error.strerror}; choose another with --metrics") from None
    return f"{f'[{host}]' if ':' in host else host}:{server.server_port}"
