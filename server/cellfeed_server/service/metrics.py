"""The server's counters, for Status and for Prometheus."""

Reading = tuple[str, str | None, float]  # A metric, its dataset if it has one, and its value.

COUNTERS = {
    "source_bytes": "Matrix and obsm bytes read from the sources",
    "ram_hits": "Rows found in RAM",
    "disk_hits": "Rows found in the disk cache",
    "misses": "Rows read from the sources",
    "sent_cells": "Cells sent",
    "sent_bytes": "Bytes of frames sent",
    "storage_wait_seconds": "Time that streams waited for rows to be read and decoded",
    "cpu_wait_seconds": "Time that streams waited for frames to be built",
    "send_wait_seconds": "Time that streams waited for the network or the trainer",
    "disk_cache_faults": "Failed writes and damaged reads in the disk cache",
    "errors": "Calls that ended in an error",
}
GAUGES = {
    "streams": "Open streams",
    "memory_limit_bytes": "The memory budget",
    "ram_cache_bytes": "Memory in cached pages",
    "reserved_bytes": "Memory in windows and frames",
    "disk_cache_bytes": "Size of the disk cache",
    "disk_cache_limit_bytes": "Limit of the disk cache",
}
