"""cellstream's per-cell layout under a uniform shuffle, on two threads. It yields SciPy batches and no label."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import cellstream
import numpy as np

from benchmarks.trials import main, warmed


def run(store: str, convert: str | None = None, callers: int = 1, ascending: bool = False) -> dict[str, float]:
    opened = time.perf_counter()
    if convert:
        cells = anndata.concat([anndata.read_h5ad(path) for path in sorted(Path(convert).iterdir())])
        cellstream.write_sharded(cells, store, layout="cell", overwrite=True)
        return {"conversion_seconds": round(time.perf_counter() - opened, 1)}
    archive, random = cellstream.open(store), np.random.default_rng(0)

    def gather(rows: np.ndarray) -> int:
        return archive.gather_rows(np.sort(rows) if ascending else rows, n_threads=2 // callers).shape[0]

    def epochs(count: int) -> Iterator[int]:
        batches = (
            rows
            for _ in range(count)
            for rows in np.split(random.permutation(archive.n_obs), range(512, archive.n_obs, 512))
        )
        if callers == 1:
            yield from map(gather, batches)
            return
        with ThreadPoolExecutor(callers) as pool:
            pending = deque(pool.submit(gather, next(batches)) for _ in range(4))
            for rows in batches:
                pending.append(pool.submit(gather, rows))
                yield pending.popleft().result()
            yield from (future.result() for future in pending)

    return warmed(epochs, 4, opened)


if __name__ == "__main__":
    main(run)
