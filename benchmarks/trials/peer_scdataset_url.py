"""scDataset over H5AD files at URLs, which h5py reads through fsspec.

An epoch would take minutes, so each worker is timed for two windows. Its files are opened before the clock starts.
"""

import multiprocessing
import time
from typing import Any

import fsspec
import h5py
import torch
from scdataset import BlockShuffling, scDataset

from benchmarks.trials import main, timed
from benchmarks.trials.peer_scdataset import H5adFiles, cut

WINDOWS = 2


def run(urls: list[str], window: int, workers: int, cache: str, block: int = 1 << 16) -> dict[str, float]:
    def open_url(url: str) -> Any:
        return h5py.File(fsspec.filesystem("http").open(url, block_size=block, cache_type=cache))

    def open_in_worker(worker: int) -> None:
        for matrix in files.matrices:
            matrix[:1]
        all_open.wait()

    opened, all_open = time.perf_counter(), multiprocessing.Barrier(workers + 1)
    files = H5adFiles(urls, slices=True, opener=open_url)
    cells = scDataset(files, BlockShuffling(block_size=64), 512, fetch_factor=window // 512, batch_callback=cut)
    options = {"num_workers": workers, "prefetch_factor": window // 512 + 1, "worker_init_fn": open_in_worker}
    batches = iter(torch.utils.data.DataLoader(cells, batch_size=None, **options))
    all_open.wait()
    return timed((len(labels) for _, labels in batches), opened, WINDOWS * workers * window)


if __name__ == "__main__":
    main(run)
