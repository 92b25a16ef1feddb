"""annbatch with zarrs, on its own shuffled store. It yields SciPy batches, which spares it the step to torch."""

import time
from pathlib import Path
from typing import Any

import anndata
import zarr
from annbatch import DatasetCollection, Loader

from benchmarks.trials import main, warmed


def one_label(group: Any) -> Any:
    return anndata.AnnData(
        X=anndata.io.sparse_dataset(group["X"]), obs=anndata.io.read_elem(group["obs"])[["cell_type"]]
    )


def run(store: str, convert: str | None = None, chunk: int = 64, window: int = 16_384) -> dict[str, float]:
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    opened = time.perf_counter()
    if convert:
        DatasetCollection(store).add_adatas(sorted(Path(convert).iterdir()), shuffle=True)
        return {"conversion_seconds": round(time.perf_counter() - opened, 1)}
    with anndata.settings.override(remove_unused_categories=False):
        loader = Loader(
            batch_size=512,
            chunk_size=chunk,
            preload_nchunks=window // chunk,
            shuffle=True,
            to=None,
            preload_to_gpu=False,
        )
        loader = loader.use_collection(DatasetCollection(store), load_adata=one_label)
    return warmed(lambda n: (batch["X"].shape[0] for _ in range(n) for batch in loader), 2, opened)


if __name__ == "__main__":
    main(run)
