"""The JAX example, and the layout that it uses."""

import os
import re
import subprocess
import sys

import numpy as np

from cellfeed import RemoteDataset
from tests.support import ROOT, dense


def test_the_example_learns_and_compiles_once(lab):
    command = [sys.executable, ROOT / "examples/jax_classifier.py", lab.address]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "JAX_PLATFORMS": "cpu"})
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]
    assert len(losses) == 3 and losses[2] < losses[0], result.stderr
    assert result.stdout.count("compiling") == 1


def test_the_numpy_layout_is_dense_arrays(atlas):
    batch = RemoteDataset(atlas.address, batch_size=50, layout="numpy", dtype="float16", obs=["kind"]).batch_at(0, 1)
    assert all(type(array) is np.ndarray for array in (batch["X"], batch["index"], batch["obs"]["kind"]))
    np.testing.assert_array_equal(batch["X"], dense(atlas.cells.X[batch["index"]]).astype(np.float16), strict=True)
