"""The loop, fed with random rows of a SciPy matrix in its own memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import torch

from benchmarks.trials import main
from benchmarks.trials.loop import as_tensor, kept_share


def run(path: str, batch_size: int, dense: bool) -> dict[str, float]:
    cells = anndata.concat([anndata.read_h5ad(file) for file in sorted(Path(path).iterdir())])
    matrix = cells.X
    labels = cells.obs["cell_type"].astype("category").cat.codes.to_numpy(np.int64)
    random = np.random.default_rng(0)

    def epoch() -> Iterator[Any]:
        order = random.permutation(cells.n_obs)
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            yield as_tensor(matrix[rows], dense), torch.from_numpy(labels[rows])

    return kept_share(epoch)


if __name__ == "__main__":
    main(run)
