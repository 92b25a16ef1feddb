"""The data modules resume by themselves on a dataset that has grown."""

import pytest

from tests.client.test_growth import add_file
from tests.support import Server, write_files

pytestmark = [pytest.mark.xdist_group("scvi"), pytest.mark.filterwarnings("ignore")]
PANEL = {"allow": ["unmeasured_genes"]}  # The added file has only three genes.


def test_data_modules_resume_on_the_sources_of_their_checkpoints(tmp_path):
    import lightning
    import torch

    from cellfeed.integrations.lightning import RemoteDataModule
    from cellfeed.integrations.scvi import ScviDataModule

    class GrownModel(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(60, 1), []

        def training_step(self, batch):
            self.seen.append((batch["index"].tolist(), batch["obs"]["kind"].tolist()))
            return self.validation_step(batch)

        def on_train_batch_end(self, *details):
            if self.global_step == 4:
                self.trainer.save_checkpoint(tmp_path / "4.ckpt")

        def validation_step(self, batch):
            return self.layer(batch["X"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def fit(steps, checkpoint=None):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer, model = lightning.Trainer(max_steps=steps, accelerator="cpu", **quiet), GrownModel()
        data = RemoteDataModule(server.address, batch_size=50, obs=["kind"], layout="dense", val={}, **PANEL)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        return model.seen

    write_files(tmp_path / "data", [200, 100])
    with Server(tmp_path / "data") as server:
        expected = fit(10)
        before = ScviDataModule(server.address, batch_key="kind")
        add_file(tmp_path / "data" / "a.h5ad")
        server.reload()
        assert fit(10, tmp_path / "4.ckpt") == expected[4:]

        after = ScviDataModule(server.address, batch_key="kind", **PANEL)
        assert (after.n_obs, after.n_vars, after.n_batch) == (370, 62, 4)
        after.load_state_dict(before.state_dict())
        for module in (before, after):
            assert (module.n_obs, module.n_vars, module.batch_labels) == (300, 60, ["B", "NK", "T"])
            assert module.inference_dataloader().n_cells == module.streams["train"].n_cells == 300
