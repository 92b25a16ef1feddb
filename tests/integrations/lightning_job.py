"""Fits under torchrun, and writes the cells that each step and each validation saw."""

import json
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

import cellfeed

address, folder, stage = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
OPTIONS = {"batch_size": 20, "layout": "dense", "order": cellfeed.Shuffle(4, 64)}
LIMITED = {"limit_train_batches": 5, "val_check_interval": 2}
SCENARIOS = {
    "module": {},
    "limited": LIMITED,
    "bare": LIMITED,
    "endless": LIMITED,
    "counted": {"max_steps": 32, "max_epochs": -1},
}


class Model(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.layer, self.name, self.seen, self.validated = torch.nn.Linear(300, 1), name, [], []

    def training_step(self, batch, step):
        self.seen.append([self.current_epoch, batch["index"].tolist()])
        return self.layer(batch["X"]).mean()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, step):
        self.validated[-1] += batch["index"].tolist()

    def on_train_batch_end(self, *arguments):
        if stage == "unbroken" and self.current_epoch == 1:
            self.trainer.save_checkpoint(folder / f"{self.name}-{len(self.seen)}.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def fit(name, checkpoint=None):
    model, train, val = Model(name), {"rows": range(301), "repeat": name == "endless"}, {"rows": range(400, 491)}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, name + "-end{epoch}", save_top_k=-1, save_on_train_epoch_end=True
    )
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=int(sys.argv[4]), logger=False, num_sanity_val_steps=0,
        enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=checkpoint is None,
        callbacks=[saver] if checkpoint is None else [], **{"max_epochs": 4, **SCENARIOS[name]},
    )  # fmt: skip
    if name == "bare":
        validation = DataLoader(cellfeed.RemoteDataset(address, **OPTIONS, **val), batch_size=None)
        trainer.fit(model, cellfeed.RemoteDataset(address, **OPTIONS, **train), validation, ckpt_path=checkpoint)
    else:
        trainer.fit(model, cellfeed.RemoteDataModule(address, train=train, val=val, **OPTIONS), ckpt_path=checkpoint)
    label = name if checkpoint is None else checkpoint.stem
    (folder / f"{stage}.{label}.{trainer.global_rank}.json").write_text(json.dumps([model.seen, model.validated]))


if stage == "unbroken":
    for scenario in SCENARIOS:
        fit(scenario)
else:
    for label in sys.argv[5:]:
        fit(label.split("-")[0], folder / f"{label}.ckpt")
torch.distributed.barrier()
