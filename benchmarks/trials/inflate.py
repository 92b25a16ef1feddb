"""libdeflate alone, on two threads, over the chunks of gzip H5AD files. Reading them is not timed."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import imagecodecs
import numpy as np

from benchmarks.trials import main


def decode(chunks: list[bytes], size: int) -> None:
    out = np.empty(size, np.uint8)
    for chunk in chunks:
        imagecodecs.deflate_decode(chunk, out=out)


def run(path: str) -> dict[str, float]:
    cells, seconds = 0, 0.0
    with ThreadPoolExecutor(2) as pool:
        for name in sorted(Path(path).iterdir()):
            with h5py.File(name) as file:
                arrays = [file["X/data"], file["X/indices"]]
                chunks = [one.id.read_direct_chunk((i,))[1] for one in arrays for i in range(0, len(one), *one.chunks)]
                size = max(one.chunks[0] * one.dtype.itemsize for one in arrays)
                cells += len(file["X/indptr"]) - 1
            started = time.perf_counter()
            list(pool.map(decode, (chunks[::2], chunks[1::2]), (size, size)))
            seconds += time.perf_counter() - started
    return {"cells_per_second": cells / seconds}


if __name__ == "__main__":
    main(run)
