"""A sampler of one's own, under each trainer."""

import copy

import numpy as np
import pytest
import torch

import cellfeed
from cellfeed import Batches, Map, RemoteDataset
from tests.client.test_own_batches import VOCAB, ByEpoch
from tests.support import fails, indices

pytestmark = pytest.mark.filterwarnings("ignore")
EPOCHS = [rows for epoch in range(3) for rows in ByEpoch().of(epoch)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes(atlas, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(state):
        cells = RemoteDataset(atlas.address, order=Batches(ByEpoch()), layout="dense")
        made = StatefulDataLoader(cells, batch_size=None, num_workers=workers)
        made.load_state_dict(state)
        return made

    first = loader({})
    assert indices(first) == EPOCHS[:12]
    states = [copy.deepcopy(first.state_dict()) for _ in first]
    for done in (1, 6, 12):
        resumed = loader(states[done - 1])
        assert indices(resumed) + indices(resumed) == EPOCHS[12 + done :]


def test_lightning_resumes_in_mid_epoch_and_validates_in_stored_order(atlas, tmp_path):
    import lightning

    class Noting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen, self.validated = torch.nn.Linear(300, 1), [], []

        def training_step(self, batch):
            self.seen.append(batch["index"].tolist())
            return self.layer(batch["X"]).sum()

        def validation_step(self, batch):
            self.validated += batch["index"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def fit(sampler, checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=17, save_top_k=-1)
        options = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0, "callbacks": [saver]}
        data = cellfeed.RemoteDataModule(atlas.address, order=Batches(sampler), batch_size=500, layout="dense", val={})
        lightning.Trainer(max_epochs=3, accelerator="cpu", **options).fit(model := Noting(), data, ckpt_path=checkpoint)
        return model

    whole = fit(ByEpoch())
    assert whole.seen == EPOCHS and whole.validated == list(range(1_003)) * 3
    assert fit(ByEpoch(), tmp_path / "step=17.ckpt").seen == EPOCHS[17:]
    with fails("not those of the saved state"):
        fit(ByEpoch(seed=1), tmp_path / "step=17.ckpt")
    with fails("__len__"):
        fit(iter(EPOCHS))


def test_scvi_trains_on_the_samplers_batches(atlas, tmp_path, monkeypatch):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    monkeypatch.chdir(tmp_path)
    lists = [np.arange(start, start + 10 + start) for start in range(5)]
    data = ScviDataModule(atlas.address, batch_key="donor", train={"order": Batches(lists)})
    model, seen = scvi.model.SCVI(registry=data.registry, n_hidden=8), []
    loss = scvi.module.VAE.loss
    monkeypatch.setattr(scvi.module.VAE, "loss", lambda *a, **k: seen.append(a[1]["X"].numpy()) or loss(*a, **k))
    model.train(max_epochs=2, datamodule=data, enable_progress_bar=False, accelerator="cpu")
    np.testing.assert_array_equal(np.vstack(seen), atlas.cells.X[np.concatenate(lists * 2)].toarray())


def test_the_hugging_face_trainer_resumes(atlas, tmp_path):
    import transformers

    from cellfeed.integrations.transformers import Trainer

    def train(checkpoint=None):
        seen = []

        def noted(batch):
            seen.append(batch["index"].tolist())
            return batch

        steps = [cellfeed.GeneTokens(VOCAB, max_length=9), cellfeed.Mask(0.9, token=300), Map(lambda batch, _: batch)]
        cells = RemoteDataset(atlas.address, order=Batches(ByEpoch()), preprocess=steps, transform=noted)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=301, **sizes))
        options = {"num_train_epochs": 3, "save_steps": 17, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        Trainer(model, arguments, train_dataset=cells).train(resume_from_checkpoint=checkpoint)
        return seen

    assert train() == EPOCHS
    assert train(str(tmp_path / "checkpoint-17")) == EPOCHS[17:]
