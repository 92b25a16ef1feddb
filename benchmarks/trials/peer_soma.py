"""tiledbsoma-ml, with sparse output."""

import time

import tiledbsoma
from tiledbsoma_ml import ExperimentDataset

from benchmarks.trials import main, timed


def run(store: str, chunk: int, window: int = 16_384, most: int | None = None) -> dict[str, float]:
    opened = time.perf_counter()
    with tiledbsoma.Experiment.open(store) as experiment, experiment.axis_query("RNA") as query:
        settings = {"batch_size": 512, "io_batch_size": window, "shuffle_chunk_size": chunk, "return_sparse_X": True}
        cells = ExperimentDataset(query, layer_name="data", obs_column_names=["cell_type"], seed=0, **settings)
        return timed((len(obs) for _, obs in cells), opened, most)


if __name__ == "__main__":
    main(run)
