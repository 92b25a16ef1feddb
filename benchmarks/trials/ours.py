"""cellfeed: a new server, and one trainer that does nothing with its batches."""

import importlib
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.trials import main, memory_mb, timed


def run(
    path: str, server: dict[str, Any] | None = None, order: tuple[Any, ...] = ("Shuffle", 64, 16_384),
    epochs_before: int = 0, epochs: int = 1, cold: bool = False, most: int | None = None, **options: Any,
) -> dict[str, float]:  # fmt: skip
    importlib.import_module("torch")
    base = memory_mb(field="VmRSS")
    import cellfeed

    make = cellfeed.RemoteDataset
    for file in Path(path).iterdir() if cold else ():
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    opened = time.perf_counter()
    with cellfeed.local(path, **(server or {})) as local:
        ready, client = time.perf_counter() - opened, cellfeed.connect(local.address)
        options = {"batch_size": 512, "obs": ["cell_type"], **options}
        cells = make(local.address, order=getattr(cellfeed, order[0])(*order[1:]), **options)
        for _ in range(epochs_before):
            timed(len(batch["index"]) for batch in cells)
        before = client.status()["counters"]
        figures = timed((len(batch["index"]) for _ in range(epochs) for batch in cells), opened, most)
        after = client.status()["counters"]
        return {
            **figures,
            "ready_seconds": ready,
            "client_added_mb": figures["peak_mb"] - base,
            "server_peak_mb": memory_mb(local.pid),
            "peak_mb": figures["peak_mb"] + memory_mb(local.pid),
            "cache_mb": after["ram_cache_bytes"] / 1e6,
            "wire_bytes_per_cell": (after["sent_bytes"] - before["sent_bytes"]) / figures["cells"],
            "source_mb": (after["source_bytes"] - before["source_bytes"]) / 1e6,
        }


if __name__ == "__main__":
    main(run)
