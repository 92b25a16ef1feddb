"""Loaders that keep their position from Lightning: a resumed run is right, or is refused before its first step."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import cellfeed
from tests.support import indices

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class SavingModel(lightning.LightningModule):
    def __init__(self, make_loader, folder):
        super().__init__()
        self.layer, self.make_loader, self.folder, self.steps = torch.nn.Linear(300, 1), make_loader, folder, []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, step):
        self.steps.append(batch["index"].tolist())
        return self.layer(batch["X"]).mean()

    def on_train_batch_end(self, *arguments):
        if self.global_step == 7:
            self.trainer.save_checkpoint(self.folder / "middle.ckpt")

    def on_train_epoch_end(self):
        if self.global_step == 10:
            self.trainer.save_checkpoint(self.folder / "end.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-6)


def fit(make_loader, folder, checkpoint=None, **options):
    model = SavingModel(make_loader, folder)
    trainer = lightning.Trainer(**{"max_steps": 15, "accelerator": "cpu", **QUIET, **options})
    trainer.fit(model, ckpt_path=checkpoint and folder / checkpoint)
    return model.steps


def stream(atlas, **options):
    return cellfeed.RemoteDataset(atlas.address, batch_size=20, rows=range(100), layout="dense", **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_resumes_between_epochs_and_is_refused_within_one(atlas, tmp_path, workers):
    def loader(cells=None):
        return DataLoader(cells or stream(atlas), batch_size=None, num_workers=workers)

    direct = stream(atlas)
    expected = [batch for _ in range(3) for batch in indices(direct)]
    assert fit(loader, tmp_path, reload_dataloaders_every_n_epochs=1) == expected
    assert fit(loader, tmp_path, "end.ckpt", max_steps=-1, max_epochs=3) == expected[10:]
    with pytest.raises(cellfeed.Error, match="max_epochs in place of max_steps"):
        fit(loader, tmp_path, "end.ckpt")
    with pytest.raises(cellfeed.Error, match=r"(?s)set_epoch\(1\).*steps_done=2.*lost_epoch"):
        fit(loader, tmp_path, "middle.ckpt")
    mended = stream(atlas)
    mended.set_epoch(1)
    mended.load_state_dict(mended.state_dict(steps_done=2))
    assert fit(lambda: loader(mended), tmp_path, "middle.ckpt") == expected[7:]


def test_an_endless_stream_resumes_only_where_lightning_skips_no_batch(atlas, tmp_path):
    def endless():
        return stream(atlas, repeat=True)

    unbroken = fit(endless, tmp_path)
    with pytest.raises(cellfeed.Error, match=r"reads a batch ahead.*RemoteDataModule"):
        fit(endless, tmp_path, "middle.ckpt")
    fit(lambda: DataLoader(endless(), batch_size=None), tmp_path)
    with pytest.raises(cellfeed.Error, match="where this endless stream stood"):
        fit(lambda: DataLoader(endless(), batch_size=None), tmp_path, "middle.ckpt")
    assert fit(endless, tmp_path, limit_train_batches=100) == unbroken
    assert fit(endless, tmp_path, "middle.ckpt", limit_train_batches=100) == unbroken[7:]
