"""What the tests of checks share: data like a real experiment's, and a way to expect refusals."""

import re
from contextlib import contextmanager

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cellfeed
from tests.server.sources.writers import write

SYMBOLS = [*(f"MT-G{i}" for i in range(5)), *(f"GENE{i}" for i in range(395))]
IDS = [f"ENSG{i:011}" for i in range(400)]


@contextmanager
def refused(*codes, match=None):
    """The block is refused for just these codes, and the message gives them for `allow=`."""
    with pytest.raises(cellfeed.Error, match=match) as caught:
        yield caught
    listed = re.search(r"allow=(\[.*\])$", str(caught.value))
    assert listed and listed[1] == str(list(codes)), caught.value


def sample(n=200, seed=0, genes=SYMBOLS, **obs):
    """Counts whose depth differs between cells, and whose means differ between genes."""
    random = np.random.default_rng([seed, 5])
    rates = np.random.default_rng(7).lognormal(-1.5, 1.5, len(genes)) * random.lognormal(0, 0.4, (n, 1))
    names = pd.Index([f"s{seed}_{i}" for i in range(n)], dtype=object)
    x = sparse.csr_matrix(random.poisson(rates).astype(np.float32))
    return anndata.AnnData(x, obs=pd.DataFrame(obs, index=names), var=pd.DataFrame(index=pd.Index(genes, dtype=object)))


def with_values(cells, x):
    changed = cells.copy()
    changed.X = sparse.csr_matrix(np.asarray(x, np.float32))
    return changed


def normalised(cells, total=1e4):
    x = cells.X.toarray()
    return x / x.sum(1, keepdims=True) * total


class Shelf(dict):
    """Datasets for one server. Each source's id is its place in its dataset."""

    def __init__(self, root):
        self.root = root

    def add(self, name, *parts, kind="h5ad", **options):
        (self.root / name).mkdir()
        kinds = [kind] * len(parts) if isinstance(kind, str) else kind
        sources = [write(kinds[i], part, self.root / name / str(i)) | {"id": str(i)} for i, part in enumerate(parts)]
        self[name] = {"sources": sources, **options}
