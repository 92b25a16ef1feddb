"""cellfeed: a new server, and one trainer that does nothing with its batches."""

import importlib
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.trials import main, memory_mb, pss_mb, timed


def run(
    path: str, server: dict[str, Any] | None = None, order: tuple[Any, ...] = ("Shuffle", 64, 16_384),
    epochs_before: int = 0, epochs: int = 1, cold: bool = False, most: int | None = None,
    transport: str = "socket", authority: str | None = None, with_query: bool = False, **options: Any,
) -> dict[str, float]:  # fmt: skip
    importlib.import_module("torch")
    base = memory_mb(field="VmRSS")
    import cellfeed
    from benchmarks.trials.transport import check_transport, connection

    make = cellfeed.RemoteDataset
    for file in Path(path).iterdir() if cold else ():
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    opened = time.perf_counter()
    with cellfeed.local(path, **(server or {})) as local:
        ready = time.perf_counter() - opened
        address = connection(local.address, transport, tls=authority)
        client = cellfeed.connect(address)
        options = {"batch_size": 512, "obs": ["cell_type"], **options}
        asked = time.perf_counter()
        cells = make(address, order=getattr(cellfeed, order[0])(*order[1:]), **options)
        earlier = [timed((len(batch["index"]) for batch in cells), opened) for _ in range(epochs_before)]
        before = client.status()["counters"]
        figures = timed((len(batch["index"]) for _ in range(epochs) for batch in cells), opened, most)
        if with_query:  # Its checks read the files that can only be read whole, which is most of such an epoch.
            figures["cells_per_second"] = figures["cells"] / (time.perf_counter() - asked)
        after = client.status()["counters"]
        check_transport(cells, transport)
        return {
            **figures,
            "first_batch_seconds": [*earlier, figures][0]["first_batch_seconds"],
            "ready_seconds": ready,
            "client_added_mb": memory_mb() - base,
            "server_peak_mb": memory_mb(local.pid),
            "pss_mb": pss_mb(os.getpid()),
            "cache_mb": after["ram_cache_bytes"] / 1e6,
            "wire_bytes_per_cell": (after["sent_bytes"] - before["sent_bytes"]) / figures["cells"],
            "source_mb": (after["source_bytes"] - before["source_bytes"]) / 1e6,
        }


if __name__ == "__main__":
    main(run)
