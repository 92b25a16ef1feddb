"""Training and evaluation streams that share cells are refused, in every integration."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import cellfeed
from cellfeed import Controls, Grouped, RemoteDataModule, RemoteDataset, Split
from tests.support import Server, make_cells

pytestmark = [pytest.mark.xdist_group("scvi"), pytest.mark.filterwarnings("ignore")]
PARTS = {"train": 0.7, "val": 0.3}
ALLOW = {"allow": ["overlapping_streams"]}


def part(name, by="feed_name", **options):
    return {"split": Split(name, PARTS, by, **options)}


def rows(atlas, **options):
    return set(RemoteDataset(atlas.address, batch_size=2000, **options).batch_at(0, 0)["index"].tolist())


@pytest.mark.parametrize("held_out", ["val", "test"])
@pytest.mark.parametrize(
    ("train", "other", "words"),
    [
        ({}, part("val"), "its own part of one Split"),
        (part("train"), {}, "its own part of one Split"),
        (part("train"), part("val", seed=1), "differ in seed"),
        (part("train"), part("val", "donor"), "differ in by"),
        ({"where": "depth > 100"}, {"where": "depth > 100"}, "exclude each other"),
        ({"rows": range(500)}, {"rows": range(499, 600)}, "exclude each other"),
        ({}, {"sources": ["part0.h5ad"]}, "exclude each other"),
    ],
)
def test_a_data_module_refuses_shared_cells_and_counts_them(atlas, held_out, train, other, words):
    shared = len(rows(atlas, **train) & rows(atlas, **other))
    with pytest.raises(
        cellfeed.Error, match=f"train and {held_out} share {shared:,} cells.*{words}.*\n.*overlapping_streams"
    ):
        RemoteDataModule(atlas.address, batch_size=50, train=train, **{held_out: other})
    RemoteDataModule(atlas.address, batch_size=50, train=train, **{held_out: other}, **ALLOW)
    RemoteDataModule(atlas.address, batch_size=50, train=None, **{held_out: other})


def test_streams_that_are_apart_or_hold_nothing_out_are_served(atlas):
    state = RemoteDataset(atlas.address, batch_size=50).state_dict()
    for options in (
        {"val": {}, "test": {}},
        {"val": {}, "sources": state["sources"]},
        {"train": part("train"), "val": part("val"), "test": part("val"), "predict": {}, "where": "depth > 100"},
        {"train": {"where": "donor != 'D3'"}, "val": {"where": "donor == 'D3'"}},
        {"train": {"sources": ["part0.h5ad"]}, "val": {"sources": ["part2.h5ad"]}},
    ):
        RemoteDataModule(atlas.address, batch_size=50, **options)


def test_controls_are_shared_only_on_purpose(atlas):
    def module(train, val, **options):
        order = {"order": Grouped("treatment", 4, Controls("treatment == 'control'", **options))}
        return RemoteDataModule(atlas.address, batch_size=8, train={**train, **order}, val={**val, **order})

    by_treatment = {"where": "treatment == 'a'"}, {"where": "treatment == 'b'"}
    n_controls = (atlas.cells.obs["treatment"] == "control").sum()
    with pytest.raises(cellfeed.Error, match=f"share {n_controls} cells, as controls.*cross_split=True"):
        module(*by_treatment)
    module(*by_treatment, cross_split=True)
    module(part("train"), part("val"))
    module(part("train"), part("val"), cross_split=True)
    with pytest.raises(cellfeed.Error, match="share"):
        module({}, part("val"), cross_split=True)


def test_scvis_data_module_refuses_shared_cells(atlas):
    from cellfeed.integrations.scvi import ScviDataModule

    for held_out in ("val", "test"):
        with pytest.raises(cellfeed.Error, match=f"train and {held_out} share"):
            ScviDataModule(atlas.address, **{held_out: part("val")})
    assert ScviDataModule(atlas.address, val=part("val"), **ALLOW).n_train == atlas.n


class CountsSteps(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(300, 1)

    def training_step(self, batch):
        return self.layer(batch["X"]).mean()

    def validation_step(self, batch, step, dataloader_idx=0):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_lightning_refuses_plain_datasets_before_a_step(atlas, sanity_steps):
    def trainer(**options):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        return lightning.Trainer(max_epochs=1, accelerator="cpu", num_sanity_val_steps=sanity_steps, **quiet, **options)

    whole, train, val = (
        RemoteDataset(atlas.address, batch_size=400, layout="dense", **own) for own in ({}, part("train"), part("val"))
    )
    for loaders in (val, [DataLoader(val, batch_size=None)]):
        refused = trainer()
        with pytest.raises(cellfeed.Error, match=f"training and validation share {val.n_cells} cells"):
            refused.fit(CountsSteps(), whole, loaders)
        assert refused.global_step == 0
    trainer(limit_val_batches=0).fit(CountsSteps(), whole, val)
    served, model = trainer(), CountsSteps()
    served.fit(model, train, val)
    served.validate(model, train, verbose=False)


class GivesMeans(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(300, 1)

    def forward(self, X, return_loss=True):
        return {"loss": self.layer(X).mean(), "logits": self.layer(X)}


def hugging_face(folder, train, evaluated):
    from transformers import TrainingArguments

    from cellfeed.integrations.transformers import Trainer

    args = TrainingArguments(folder, num_train_epochs=1, eval_strategy="epoch", use_cpu=True, save_strategy="no")
    return Trainer(GivesMeans(), args, train_dataset=train, eval_dataset=evaluated)


def test_hugging_faces_trainer_refuses_its_own_eval_dataset_only(atlas, tmp_path):
    whole, train, val = (
        RemoteDataset(atlas.address, batch_size=400, layout="dense", **own) for own in ({}, part("train"), part("val"))
    )
    for evaluated, name in ((whole, "eval_dataset"), ({"val": val, "all": whole}, r"eval_dataset\['all'\]")):
        trainer = hugging_face(tmp_path, train, evaluated)
        for start in (trainer.evaluate, trainer.train):
            with pytest.raises(cellfeed.Error, match=f"train_dataset and {name} share {train.n_cells} cells"):
                start()
    trainer = hugging_face(tmp_path, train, {"val": val})
    trainer.train()
    assert "eval_loss" in trainer.evaluate(train) and len(trainer.predict(whole).predictions) == atlas.n


def test_cells_are_compared_across_datasets_and_servers(atlas, tmp_path):
    make_cells(401, genes=300, seed=7).write_h5ad(tmp_path / "part0.h5ad")
    datasets = {"atlas": {"paths": [str(atlas.folder)]}, "first": {"paths": [str(atlas.folder / "part0.h5ad")]}}
    with Server(datasets=datasets) as twin, Server(tmp_path / "part0.h5ad", name="atlas") as namesake:

        def stream(server, name="atlas", **options):
            return RemoteDataset(server.address, name, batch_size=400, layout="dense", **options)

        for train, val in ((stream(twin), stream(twin, "first")), (stream(atlas), stream(twin, rows=range(401)))):
            with pytest.raises(cellfeed.Error, match="share 401 cells"):
                hugging_face(tmp_path / "out", train, val).train()
        hugging_face(tmp_path / "out", stream(atlas), stream(namesake, rows=range(401))).train()
