"""Lightning saves hyperparameters by pickle, so options that a release pickled must still load."""

import os
import pickle
import subprocess
import sys

import pytest

import cellfeed
from tests.releases.trees import RELEASES, importing, unpacked

OPTIONS = """
from cellfeed import *
vocab = ["<pad>", "<cls>", "<eos>", "CD4"]
controls = Controls("dose == 0", match="plate")
options = [
    Connection("127.0.0.1:1", retry_for=5), Shuffle(8, 512), Sequential(), Weighted("donor", {"a": 2}), controls,
    Grouped("drug", 4, controls), Split("train", {"train": 0.9, "val": 0.1}), Labels("donor", ["a"]), Text("dna"),
    Normalize(100), Log1p(), GeneTokens(vocab, bins=5), RankTokens(vocab, {"CD4": 2.0}), OneHot("dna", 12),
]
"""
SAVE = "import cellfeed, pickle, sys; pickle.dump((cellfeed.__file__, options), sys.stdout.buffer)"


@pytest.mark.parametrize("release", RELEASES)
def test_options_that_a_release_pickled_load_equal_to_new_ones(release, tmp_path):
    tree = unpacked(release, tmp_path)
    command = [sys.executable, "-P", "-c", OPTIONS + SAVE]
    saved = subprocess.run(command, env={**os.environ, **importing(tree)}, stdout=subprocess.PIPE, check=True).stdout
    origin, loaded = pickle.loads(saved)
    assert origin.startswith(str(tree))
    today = {}
    exec(OPTIONS, today)
    assert loaded == today["options"]
    assert all(type(option) is getattr(cellfeed, type(option).__name__) for option in loaded)
