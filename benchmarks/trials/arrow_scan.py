"""pyarrow's own scan of some columns, in stored order, into Arrow's lists."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks.trials import main, timed


def run(path: str, columns: list[str], reader: str, rows: int) -> dict[str, float]:
    def count(file: Path) -> int:
        return sum(map(len, pq.ParquetFile(file).iter_batches(rows, columns=columns, use_threads=False)))

    def sizes() -> Iterator[int]:
        if reader == "scanner":
            yield from map(len, ds.dataset(files).to_batches(columns=columns, batch_size=rows))
        else:
            yield from ThreadPoolExecutor(2).map(count, files)

    files = sorted(Path(path, "data").iterdir())
    return timed(sizes())


if __name__ == "__main__":
    main(run)
