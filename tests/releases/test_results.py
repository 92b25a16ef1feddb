"""Each format version of predict's folder, as it was written, opens and can be finished."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import cellfeed
from tests.support import Server, fails, whole

X = np.arange(1, 41, dtype=np.float32).reshape(10, 4)


def write_data(folder):
    folder.mkdir()
    for name, rows in (("a", range(4)), ("b", range(4, 10))):
        obs, var = pd.DataFrame(index=[f"cell {row}" for row in rows]), pd.DataFrame(index=list("ABCD"))
        anndata.AnnData(X[rows], obs=obs, var=var).write_h5ad(folder / f"{name}.h5ad")
    return folder


def selected(address):
    steps = [cellfeed.Normalize(2)]
    return cellfeed.RemoteDataset(address, batch_size=4, rows=range(1, 9), preprocess=steps, layout="numpy")


class Stretching(torch.nn.Module):
    def __init__(self, factor=1.0, unused=0.0):
        super().__init__()
        self.numbers = torch.nn.Parameter(torch.tensor([factor, unused]))

    def forward(self, batch):
        z = batch["X"][:, :2] * float(self.numbers[0])
        return {"z": z, "row": batch["index"], "call": [f"type {row % 2}" for row in batch["index"]]}


@pytest.mark.parametrize("has_its_part", [True, False])
def test_version_1(tmp_path, has_its_part):
    out = shutil.copytree(Path(__file__).with_name("results_v1"), tmp_path / "out")
    if not has_its_part:
        (out / "part-000000.parquet").unlink()
    with Server(data := write_data(tmp_path / "data")) as server:
        with fails("a model with other weights"):
            cellfeed.predict(selected(server.address), Stretching(2.0), out)
        assert cellfeed.predict(selected(server.address), pytest.fail if has_its_part else Stretching(), out)
        assert cellfeed.predict(selected(server.address), Stretching(unused=1.0), out)
    assert pd.read_parquet(out)["feed_name"].tolist() == [f"cell {row}" for row in range(1, 9)]
    with Server(data, obs_file=out) as server:
        _, batch = whole(server.address, where="call == 'type 1'", obs=["row"], obsm=["z"])
    assert batch["obs"]["row"].tolist() == [1, 3, 5, 7]
    np.testing.assert_allclose(batch["obsm"]["z"], (2 * X / X.sum(1, keepdims=True))[1:8:2, :2], rtol=1e-6)
