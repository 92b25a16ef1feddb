"""scVI's second epoch at batches of 128, from a stream or from an AnnData in memory."""

import time
from contextlib import ExitStack
from typing import Any

import anndata
import scvi
from lightning.pytorch import Callback

import cellfeed
from benchmarks.trials import main
from cellfeed.integrations.scvi import ScviDataModule

_QUIET = {"max_epochs": 2, "enable_progress_bar": False, "accelerator": "cpu"}


class _Clock(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_epoch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())


def run(path: str, streamed: bool) -> dict[str, float]:
    clock = _Clock()
    with ExitStack() as stack:
        if streamed:
            data = ScviDataModule(stack.enter_context(cellfeed.local(path)).address, batch_key="donor", batch_size=128)
            count = data.n_obs
            scvi.model.SCVI(registry=data.registry).train(datamodule=data, callbacks=[clock], **_QUIET)
        else:
            cells = anndata.read_h5ad(path)
            count = cells.n_obs
            scvi.model.SCVI.setup_anndata(cells, batch_key="donor")
            scvi.model.SCVI(cells).train(batch_size=128, train_size=1.0, callbacks=[clock], **_QUIET)
    return {"cells_per_second": count / (clock.ends[1] - clock.ends[0])}


if __name__ == "__main__":
    main(run)
