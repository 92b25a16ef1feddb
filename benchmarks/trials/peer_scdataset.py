"""scDataset over the H5AD files, through anndata's backed sparse reader."""

import time
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import torch
from scdataset import BlockShuffling, scDataset
from scipy import sparse

from benchmarks.trials import main, timed


class H5adFiles:
    """With `slices`, each run of rows is one read, which anndata does not arrange for a list of rows."""

    def __init__(self, paths: list[Any], slices: bool, opener: Any = h5py.File) -> None:
        self.paths, self.slices, self.opener, codes = paths, slices, opener, []
        for path in self.paths:
            with opener(path) as file:
                codes.append(file["obs/cell_type/codes"][:].astype(np.int64))
        self.starts, self.labels = np.cumsum([0, *map(len, codes)]), np.concatenate(codes)

    @cached_property
    def matrices(self) -> list[Any]:
        return [anndata.io.sparse_dataset(self.opener(path)["X"]) for path in self.paths]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Any:
        rows, parts = np.sort(rows), []
        for number, own in enumerate(np.split(rows, np.searchsorted(rows, self.starts[1:-1]))):
            own, matrix = own - self.starts[number], self.matrices[number]
            runs = np.split(own, np.flatnonzero(np.diff(own) != 1) + 1)
            if len(own):
                parts += [matrix[run[0] : run[-1] + 1] for run in runs] if self.slices else [matrix[own]]
        return sparse.vstack(parts, "csr"), self.labels[rows]


def cut(window: Any, rows: Any) -> Any:
    x = window[0][rows]
    tensors = map(torch.from_numpy, (x.indptr, x.indices, x.data))
    return torch.sparse_csr_tensor(*tensors, x.shape), torch.from_numpy(window[1][rows])


def run(path: str, workers: int, slices: bool) -> dict[str, float]:
    opened = time.perf_counter()
    files = H5adFiles(sorted(Path(path).iterdir()), slices)
    cells = scDataset(files, BlockShuffling(block_size=64), 512, fetch_factor=32, batch_callback=cut)
    loader = torch.utils.data.DataLoader(
        cells, batch_size=None, num_workers=workers, prefetch_factor=33 if workers else None
    )
    return timed((len(labels) for _, labels in loader), opened)


if __name__ == "__main__":
    main(run)
