"""Lightning saves hyperparameters by pickle, so options that a release pickled must still load."""

import os
import pickle
import subprocess
import sys

import pytest

import cellfeed
from tests.releases.program import UPGRADED
from tests.releases.trees import RELEASES, importing, unpacked
from tests.support import indices

OPTIONS = """
from cellfeed import *
vocab = ["<pad>", "<cls>", "<eos>", "CD4"]
shares = {"train": 0.9, "val": 0.1}
controls = Controls("dose == 0", match="plate")
options = [
    Connection("127.0.0.1:1", retry_for=5), Shuffle(8, 512), Sequential(), Weighted("donor", {"a": 2}), controls,
    Grouped("drug", 4, controls), Split("train", shares, "donor"), Labels("donor", ["a"]), Text("dna"),
    Normalize(100), Log1p(), GeneTokens(vocab, bins=5), RankTokens(vocab, {"CD4": 2.0}), OneHot("dna", 12),
]
"""
SECOND_OPTIONS = """
options += [
    Shuffle("auto"), Shuffle(bucket_by="feed_detected", bucket_size=64), Weighted("donor", replace=False),
    Split("val", shares, ["plate", "well"], missing="train"), Thin(total=500), Mask(0.2, on="values"),
    GeneTokens(vocab, max_length=3, padding="packed", per_cell=True), Connection("127.0.0.1:1", threads=2),
]
"""
MADE = {"dde80ec": OPTIONS, "16db584": OPTIONS + SECOND_OPTIONS}
# A split with no `by` has the rule that is now called "feed_cell".
SPLIT_THEN, SPLIT_NOW = "options.append(Split('val', shares))\n", "options.append(Split('val', shares, 'feed_cell'))"
SAVE = "import cellfeed, pickle, sys; pickle.dump((cellfeed.__file__, options), sys.stdout.buffer)"


@pytest.mark.parametrize("release", RELEASES)
def test_options_that_a_release_pickled_load_equal_to_new_ones(release, tmp_path):
    tree = unpacked(release, tmp_path)
    command = [sys.executable, "-P", "-c", MADE[release] + SPLIT_THEN + SAVE]
    saved = subprocess.run(command, env={**os.environ, **importing(tree)}, stdout=subprocess.PIPE, check=True).stdout
    origin, loaded = pickle.loads(saved)
    assert origin.startswith(str(tree))
    today = {}
    exec(MADE[release] + (SPLIT_NOW if UPGRADED else SPLIT_THEN), today)
    assert loaded == today["options"]
    assert all(type(option) is getattr(cellfeed, type(option).__name__) for option in loaded)


# torch comes first: conda-forge's needs a newer libstdc++ than the system's, which a wheel from PyPI would load.
DATASET = """
import torch, cellfeed, itertools, pickle, sys
with cellfeed.local(sys.argv[1]) as server:
    cells = cellfeed.RemoteDataset(server.address, batch_size=100, layout="numpy")
    list(itertools.islice(cells, 3))
    pickle.dump(cells, sys.stdout.buffer)
"""


def test_a_dataset_that_a_release_pickled_says_how_to_go_on(atlas, tmp_path):
    command, env = [sys.executable, "-P", "-c", DATASET, atlas.folder], importing(unpacked("16db584", tmp_path))
    old = pickle.loads(subprocess.run(command, env={**os.environ, **env}, stdout=subprocess.PIPE, check=True).stdout)
    for use in (iter, lambda cells: cells.set_epoch(1), lambda cells: cells.load_state_dict(cells.state_dict())):
        with pytest.raises(cellfeed.Error, match=r"earlier release.*make it again.*load_state_dict"):
            use(old)
    unbroken, new = (cellfeed.RemoteDataset(atlas.address, batch_size=100, layout="numpy") for _ in range(2))
    new.load_state_dict(old.state_dict())
    assert indices(new) == indices(unbroken)[3:]
