"""The data modules resume by themselves on a dataset that has grown."""

import gc

import numpy as np
import pytest

import cellfeed
from tests.client.test_selection import ANTIBODIES, add_file, write_cite_seq
from tests.support import Server, flat, write_files

pytestmark = [pytest.mark.xdist_group("scvi"), pytest.mark.filterwarnings("ignore")]
PANEL = {"allow": ["unmeasured_genes"]}  # The added file has only three genes.


@pytest.mark.parametrize(
    "lists", [{"val": {}}, {"train": {"sources": ["part0.h5ad"]}, "val": {"sources": ["part1.h5ad"]}}]
)
def test_lightning_resumes_on_the_sources_of_its_checkpoint(tmp_path, lists):
    import lightning
    import torch

    from cellfeed.integrations.lightning import RemoteDataModule

    class GrownModel(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(60, 1), []

        def training_step(self, batch):
            self.seen.append((batch["index"].tolist(), batch["obs"]["kind"].tolist()))
            return self.validation_step(batch)

        def on_train_batch_end(self, *details):
            if self.global_step == 3:
                self.trainer.save_checkpoint(tmp_path / "3.ckpt")

        def validation_step(self, batch):
            return self.layer(batch["X"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def fit(steps, checkpoint=None):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer, model = lightning.Trainer(max_steps=steps, accelerator="cpu", **quiet), GrownModel()
        data = RemoteDataModule(server.address, batch_size=50, obs=["kind"], layout="dense", **lists, **PANEL)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        return model.seen

    write_files(tmp_path / "data", [200, 100])
    with Server(tmp_path / "data") as server:
        expected = fit(10)
        add_file(tmp_path / "data" / "a.h5ad")
        server.reload()
        assert fit(10, tmp_path / "3.ckpt") == expected[3:]


def test_scvis_module_resumes_on_the_sources_of_its_checkpoint(tmp_path):
    from cellfeed.integrations.scvi import ScviDataModule

    write_files(tmp_path / "data", [200, 100])
    with Server(tmp_path / "data") as server:
        before = ScviDataModule(server.address, batch_key="kind")
        add_file(tmp_path / "data" / "a.h5ad")
        server.reload()
        after = ScviDataModule(server.address, batch_key="kind", **PANEL)
        assert (after.n_obs, after.n_vars, after.n_batch) == (370, 62, 4)
        after.load_state_dict(before.state_dict())
        for module in (before, after):
            assert (module.n_obs, module.n_vars, module.batch_labels) == (300, 60, ["B", "NK", "T"])
            assert module.inference_dataloader().n_cells == module.streams["train"].n_cells == 300


LISTS = {"train": {"sources": ["part0.h5ad", "part2.h5ad"]}, "val": {"sources": ["part1.h5ad"]}}
SHARED_LIST = {
    "sources": ["part1.h5ad", "part2.h5ad"],
    "train": {"where": "depth < 500"},
    "val": {"where": "depth > 499"},
}


def as_released(options):
    """In earlier releases, a list meant that those sources were served alone."""
    if not isinstance(options, dict):
        return options
    return {key: dict.fromkeys(value) if key == "sources" else as_released(value) for key, value in options.items()}


@pytest.mark.parametrize("saved_as", [dict, as_released])
@pytest.mark.parametrize("options", [LISTS, SHARED_LIST], ids=["own lists", "a shared list"])
@pytest.mark.parametrize("framework", ["lightning", "scvi"])
def test_each_stream_returns_to_a_checkpoints_sources_with_its_own_list(tmp_path, framework, options, saved_as):
    from cellfeed.integrations.scvi import ScviDataModule

    def module(options):
        if framework == "scvi":
            return ScviDataModule(server.address, batch_key="kind", batch_size=20, **options, **PANEL)
        return cellfeed.RemoteDataModule(server.address, obs=["kind"], batch_size=20, **options)

    write_files(tmp_path, [100, 80, 60])
    with Server(tmp_path) as server:
        before = module(saved_as(options))
        batches = iter(before.streams["train"])
        next(batches)
        state = before.state_dict()
        expected = {"train": flat(batches), "val": flat(before.streams["val"])}
        add_file(tmp_path / "a.h5ad")
        server.reload()
        after = module(options)
        assert len(after.streams["val"].genes) == 62
        after.load_state_dict(state)
        for name, stream in after.streams.items():
            assert (stream.genes, flat(stream)) == (before.streams[name].genes, expected[name])
            assert stream.categories == before.streams[name].categories


def test_streams_lists_select_among_the_sources_of_a_shared_state(tmp_path):
    write_files(tmp_path, [100, 80, 60])
    with Server(tmp_path) as server:
        before = cellfeed.RemoteDataModule(server.address, batch_size=20, **LISTS)
        state = before.state_dict()
        add_file(tmp_path / "a.h5ad")
        server.reload()
        after = cellfeed.RemoteDataModule(server.address, batch_size=20, sources=state["train"]["sources"], **LISTS)
        assert after.state_dict() == state

        newer = {**LISTS, "val": {"sources": ["a.h5ad"], **PANEL}}
        with pytest.raises(cellfeed.Error, match="val lists sources that were added since the checkpoint"):
            cellfeed.RemoteDataModule(server.address, batch_size=20, **newer).load_state_dict(state)


@pytest.mark.parametrize("sources", [None, ["c.h5ad"]])
def test_scvis_module_reads_its_own_rna_and_proteins_through_growth(tmp_path, sources):
    from cellfeed.integrations.scvi import ScviDataModule

    files = {name: write_cite_seq(tmp_path / name, seed) for seed, name in enumerate(["b.h5ad", "c.h5ad"])}

    def assert_reads(cells, names):
        values = np.concatenate([files[name].X.toarray() for name in names])
        assert list(cells.obs_names) == [cell for name in names for cell in files[name].obs_names]
        np.testing.assert_array_equal(np.hstack([cells.X.toarray(), cells.obsm[ANTIBODIES]]), values)

    with Server(tmp_path) as server:
        module = ScviDataModule(server.address, proteins=ANTIBODIES, sources=sources)
        assert_reads(module.read(), sources or files)
        write_cite_seq(tmp_path / "a.h5ad", 5, genes=["a0", *files["b.h5ad"].var_names[:20]], lot=np.arange(40))
        server.reload()
        assert_reads(module.read(), sources or files)
        assert_reads(module.read(sources=["b.h5ad"]), ["b.h5ad"])
        assert_reads(module.read(rows=range(40, 80)), ["c.h5ad"])
        assert "lot" not in module.read().obs


def grown(tmp_path, server, name="a.h5ad"):
    (tmp_path / "data" / name).parent.mkdir(exist_ok=True)
    add_file(tmp_path / "data" / name)
    server.reload()


def test_rows_that_are_looked_up_anew_are_not_applied_to_a_checkpoints_sources(tmp_path):
    from cellfeed.integrations.lightning import RemoteDataModule

    def module(rows):
        train = {"sources": ["part0.h5ad"]}
        return RemoteDataModule(
            server.address, batch_size=50, obs=["feed_name"], train=train, val={"rows": rows}, **PANEL
        )

    def held_out():
        return cellfeed.connect(server.address).obs(sources=["part1.h5ad"])["feed_index"].to_numpy()[:20]

    cells = write_files(tmp_path / "data", [200, 100])
    with Server(tmp_path / "data") as server:
        state = module(then := held_out()).state_dict()
        grown(tmp_path, server)
        gc.collect()
        with pytest.raises(cellfeed.Error, match="renumbered_rows"):
            module(held_out()).load_state_dict(state)
        gc.collect()
        held_out()
        resumed = RemoteDataModule(
            server.address, batch_size=50, obs=["feed_name"], train={"sources": ["part0.h5ad"]}, val={"rows": then},
            allow=[*PANEL["allow"], "overlapping_streams"],
        )  # fmt: skip
        resumed.load_state_dict(state)
        assert next(iter(resumed.streams["val"]))["obs"]["feed_name"] == list(cells.obs_names[200:220])


def test_a_shared_state_gives_no_stream_other_codes_or_trains_list(tmp_path):
    from cellfeed.integrations.lightning import RemoteDataModule

    def module(**options):
        return RemoteDataModule(server.address, batch_size=50, obs=["kind"], **options, **PANEL)

    write_files(tmp_path / "data", [200, 100])
    parts = {
        name: {"split": cellfeed.Split(name, {"train": 0.5, "val": 0.5}, "feed_name")} for name in ("train", "val")
    }
    with Server(tmp_path / "data") as server:
        first = module(train={"sources": ["part0.h5ad"], **parts["train"]}, val=parts["val"])
        state = first.state_dict()
        grown(tmp_path, server)
        with pytest.raises(cellfeed.Error, match="val lists sources that were added since the checkpoint"):
            module(sources=state["train"]["sources"], val={"sources": ["a.h5ad"]})
        resumed = module(sources=state["train"]["sources"], **parts)
        resumed.load_state_dict(state)
        assert flat(resumed.streams["val"]) == flat(first.streams["val"])


def test_a_new_namesake_is_not_taken_for_a_source_of_a_state(tmp_path):
    from cellfeed.integrations.lightning import RemoteDataModule

    write_files(tmp_path / "data", [70])
    with Server(tmp_path / "data") as server:
        job = cellfeed.RemoteDataset(server.address, batch_size=50, sources=dict.fromkeys(["part0.h5ad"]))
        grown(tmp_path, server, "lab2/part0.h5ad")
        assert sorted(flat(job)) == list(range(70))
        sources = job.state_dict()["sources"]
        with pytest.raises(cellfeed.Error, match=r"'lab2/part0.h5ad' is not served"):
            RemoteDataModule(server.address, batch_size=50, sources=sources, val={"sources": ["lab2/part0.h5ad"]})
