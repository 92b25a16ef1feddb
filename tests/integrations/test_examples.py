import os
import re
import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

from tests.support import ROOT, Server, torchrun

EXAMPLES = ROOT / "examples"


def assert_learns(output):
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 3 and losses[-1] < losses[0], output


def python(script, *arguments, **options):
    result = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("script", ["masked_genes.py", "masked_genes.py --packed --bucketed", "perturbation.py"])
def test_an_example_learns(lab, script):
    assert_learns(python(*script.split(), lab.address))


def test_the_sequence_example_learns(lab):
    with Server(lab.folder / "sequences.h5") as server:
        assert_learns(python("sequence_cnn.py", server.address))


def test_the_scvi_example_learns_and_embeds(lab, tmp_path):
    output = python("scvi_model.py", lab.address, "model", cwd=tmp_path)
    assert_learns(output)
    assert "embedding: (1500, 10)" in output


def test_the_ddp_example_learns_and_resumes_on_another_world_size(lab, tmp_path):
    assert_learns(torchrun(2, EXAMPLES / "ddp_classifier.py", lab.address, tmp_path / "saved.pt").stdout)
    assert torchrun(1, EXAMPLES / "ddp_classifier.py", lab.address, tmp_path / "saved.pt").stdout.startswith("epoch 2")


def test_the_hugging_face_example_learns(lab, tmp_path):
    assert_learns(python("hugging_face_bert.py", lab.address, tmp_path / "bert"))


def test_embeddings_are_written_in_cell_order(lab, tmp_path):
    torchrun(2, EXAMPLES / "embeddings.py", lab.address, tmp_path / "out")
    x = anndata.concat([anndata.read_h5ad(path) for path in sorted((lab.folder / "data").iterdir())]).X
    weights = torch.randn(400, 16, generator=torch.Generator().manual_seed(0)).numpy()
    np.testing.assert_allclose(np.stack(pd.read_parquet(tmp_path / "out")["embedding"]), x.log1p() @ weights, atol=1e-3)


def test_accelerate_neither_loses_nor_repeats_a_cell(lab, tmp_path):
    script, env = EXAMPLES / "accelerate_classifier.py", {**os.environ, "ACCELERATE_USE_CPU": "true"}
    output = torchrun(2, script, lab.address, tmp_path / "state", env=env).stdout
    assert_learns(output)
    output += python(script, lab.address, tmp_path / "state", env=env)
    assert re.findall(r"epoch (\d): .*, (\d+) cells seen once", output) == [(str(epoch), "1500") for epoch in range(6)]
