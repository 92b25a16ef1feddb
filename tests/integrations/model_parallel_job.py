"""Runs two copies of a model, each in two shards, under torchrun, and writes the cells that each stage saw."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch
from lightning.fabric import strategies
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

import cellfeed

address, folder = sys.argv[1], Path(sys.argv[2])
OPTIONS = {"batch_size": 20, "layout": "dense", "rows": range(101), "allow": ["overlapping_streams"]}
seen = defaultdict(list)


class ShardedModel(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def configure_model(self):
        self.layer = torch.nn.Linear(300, 1)

    def note(self, stage, batch):
        seen[f"{self.name} {stage} {self.current_epoch}"] += batch["index"].tolist()

    def training_step(self, batch, step):
        self.note("train", batch)
        return self.layer(batch["X"]).mean()

    def validation_step(self, batch, step):
        self.note("val", batch)

    def test_step(self, batch, step):
        self.note("test", batch)

    def predict_step(self, batch, step):
        self.note("predict", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def trainer(epochs=1):
    return lightning.Trainer(
        accelerator="cpu", devices=4, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2),
        max_epochs=epochs, logger=False, num_sanity_val_steps=0, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=False,
    )  # fmt: skip


fabric = lightning.Fabric(
    accelerator="cpu", devices=4, strategy=strategies.ModelParallelStrategy(lambda model, mesh: model, 2, 2)
)
fabric.launch()
cells = cellfeed.RemoteDataset(address, seed=4, **OPTIONS)
for epoch, loader in enumerate((cells, DataLoader(cells, batch_size=None, num_workers=1))):
    seen[f"fabric train {epoch}"] = [row for batch in loader for row in batch["index"].tolist()]

data = cellfeed.RemoteDataModule(address, val={}, test={}, predict={}, **OPTIONS)
trainer(3).fit(ShardedModel("module"), data)
trainer().test(ShardedModel("module"), data, verbose=False)
trainer().predict(ShardedModel("module"), data)
workers = DataLoader(cellfeed.RemoteDataset(address, seed=1, **OPTIONS), batch_size=None, num_workers=1)
trainer().fit(ShardedModel("bare"), cellfeed.RemoteDataset(address, seed=2, **OPTIONS), workers)
trainer().fit(ShardedModel("given"), cellfeed.RemoteDataModule(address, rank=0, world_size=1, **OPTIONS))

# The second copy's shards both end an epoch before the first copy's begin it, and are the first into the next.
rank = torch.distributed.get_rank()
by_hand = cellfeed.RemoteDataset(address, seed=3, rank=rank // 2, world_size=2, **OPTIONS)
for epoch in range(2):
    for turn in (2, 3, 0, 1):
        if turn == rank:
            seen[f"by_hand train {epoch}"] = [row for batch in by_hand for row in batch["index"].tolist()]
        torch.distributed.barrier()
(folder / f"{rank}.json").write_text(json.dumps(seen))
