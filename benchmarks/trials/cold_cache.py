"""cellfeed: a uniform shuffle from a full disk cache, with its files in the system's page cache or dropped from it."""

import os
from pathlib import Path

import cellfeed
from benchmarks.harness import into_page_cache
from benchmarks.trials import main, timed
from benchmarks.trials.transport import ONE_HOST, check_transport, connection


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("v*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_the_device(pid: int) -> int:
    lines = Path(f"/proc/{pid}/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def run(data: str, cache: str, memory: int, cold: bool) -> dict[str, float]:
    """Times an epoch after an untimed one, which fills the disk cache if it must."""
    with cellfeed.local(data, memory=memory, cache_dir=cache) as server:
        options = {"batch_size": 512, "obs": ["cell_type"], "order": cellfeed.Shuffle(1)}
        cells = cellfeed.RemoteDataset(connection(server.address, ONE_HOST), **options)
        timed(len(batch["index"]) for batch in cells)
        (drop_from_page_cache if cold else into_page_cache)(Path(cache))
        before = bytes_from_the_device(server.pid)
        figures = timed(len(batch["index"]) for batch in cells)
        check_transport(cells, ONE_HOST)
        return {
            "cells_per_second": figures["cells_per_second"],
            "device_mb": (bytes_from_the_device(server.pid) - before) / 1e6,
        }


if __name__ == "__main__":
    main(run)
