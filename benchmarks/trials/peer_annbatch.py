"""annbatch with zarrs, on its own shuffled store. It yields SciPy batches, which spares it the step to torch."""

import time
from pathlib import Path
from typing import Any

import anndata
import zarr
from annbatch import DatasetCollection, Loader

from benchmarks.trials import main, warmed

zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def one_label(group: Any) -> Any:
    return anndata.AnnData(
        X=anndata.io.sparse_dataset(group["X"]), obs=anndata.io.read_elem(group["obs"])[["cell_type"]]
    )


def loader_of(store: str, batch_size: int, chunk: int, window: int) -> Loader:
    with anndata.settings.override(remove_unused_categories=False):
        loader = Loader(
            batch_size=batch_size,
            chunk_size=chunk,
            preload_nchunks=window // chunk,
            shuffle=True,
            to=None,
            preload_to_gpu=False,
        )
        return loader.use_collection(DatasetCollection(store), load_adata=one_label)


def run(store: str, convert: str | None = None, chunk: int = 64, window: int = 16_384) -> dict[str, float]:
    opened = time.perf_counter()
    if convert:
        DatasetCollection(store).add_adatas(sorted(Path(convert).iterdir()), shuffle=True)
        return {"conversion_seconds": round(time.perf_counter() - opened, 1)}
    loader = loader_of(store, 512, chunk, window)
    return warmed(lambda n: (batch["X"].shape[0] for _ in range(n) for batch in loader), 2, opened)


if __name__ == "__main__":
    main(run)
