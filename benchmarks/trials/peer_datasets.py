"""Hugging Face datasets, streaming local files as Arrow tables: its fastest format, and no matrix."""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.trials import main, timed


def run(path: str, columns: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HF_HOME=home, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        import datasets

        opened, files = time.perf_counter(), sorted(map(str, Path(path, "data").iterdir()))
        cells = datasets.IterableDataset.from_parquet(files, columns=[*columns, "cell_type"]).with_format("arrow")
        return timed(map(len, cells.shuffle(seed=0, buffer_size=16_384).iter(512)), opened)


if __name__ == "__main__":
    main(run)
