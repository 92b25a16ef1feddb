"""The tutorial runs, prints what its page shows, and does what its sentences say."""

import re

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

from tests.docs import tutorial

# What may differ between machines and versions of libraries: fingerprints, and sizes and scores with a decimal point.
VARYING = re.compile(r"(?<=fingerprint )\S+|\d+\.\d+")


def steady(outputs):
    return {command: VARYING.sub("#", output).split() for command, output in outputs.items()}


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    folder, printed = tmp_path / "tutorial", tutorial.outputs(tutorial.follow(tmp_path))
    shown = tutorial.outputs(tutorial.PAGE.read_text())
    assert steady(printed) == steady(shown), "the page is out of date; run `python -m tests.docs.tutorial`"

    got, claimed = (list(map(float, re.findall(r"accuracy (\S+)", x["python train.py"]))) for x in (printed, shown))
    assert got == pytest.approx(claimed, abs=0.05) and got[-1] > 0.8
    assert float(re.findall(r"accuracy (\S+)", printed["python second.py"])[0]) > 0.8
    assert (folder / "audit.png").stat().st_size and (folder / "umap.png").stat().st_size

    # The file that needed the most mending, embedded again without cellfeed.
    saved, gut = torch.load(folder / "model.pt"), anndata.read_h5ad(folder / "data/gut.h5ad")
    results = pd.read_parquet(folder / "embedded").query("feed_source == 'gut.h5ad'").set_index("feed_name")
    counts = gut.raw.X.toarray()
    columns = [list(gut.var["symbol"]).index(gene) for gene in saved["provenance"]["genes"]]
    values = np.log1p(counts * 1e4 / counts.sum(axis=1, keepdims=True))[:, columns]
    expected = values @ saved["encoder"]["weight"].numpy().T + saved["encoder"]["bias"].numpy()
    np.testing.assert_allclose(np.stack(results.loc[gut.obs_names, "X_model"]), expected, atol=1e-3)
