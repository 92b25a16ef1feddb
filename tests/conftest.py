import gc
import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.support import ABSENT, Server, counts, make_cells, write_files

# Nothing that a test starts may report home, look for cloud metadata, or listen beyond loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    HF_ENDPOINT="http://127.0.0.1:1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
for name in ("RANK", "WORLD_SIZE", "CELLFEED_TOKEN", "CELLFEED_TOKENS", "AWS_PROFILE", "HF_TOKEN"):
    os.environ.pop(name, None)
# Without bytecode on disk, each new interpreter would compile cellfeed again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

WHY_ABSENT = "{} is not installed: it does not work with pandas 3"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the libraries. Their objects stay, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """A file's tests go to one worker, so that its servers and data are made once."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    for item, (word, library) in itertools.product(items, ABSENT.items()):
        if word in item.name.lower():
            item.add_marker(pytest.mark.skip(reason=WHY_ABSENT.format(library)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that imports an absent library. A fixture that does so fails, lest it take other tests with it."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ABSENT.values():
            pytest.skip(WHY_ABSENT.format(error.name))
        raise


@pytest.fixture(scope="session")
def atlas(tmp_path_factory):
    """A server whose one dataset has 1,003 cells in three files, with `cells` as anndata joins them."""
    import anndata
    import pandas as pd

    folder, parts = tmp_path_factory.mktemp("atlas"), []
    for seed, (n, compression) in enumerate([(401, None), (2, "gzip"), (600, "lzf")]):
        random = np.random.default_rng([seed, 2])
        part = make_cells(
            n,
            genes=300,
            seed=seed,
            treatment=pd.Categorical(random.choice(["control", "a", "b"], n)),
            age=pd.array(np.where(random.random(n) < 0.2, None, random.integers(1, 90, n)), "Int64"),
            note=pd.Categorical(random.choice(np.array(["x", "é y", None], object), n)),
            dna=["".join(random.choice(list("ACGTNacgt"), size)) for size in random.integers(10, 40, n)],
        )
        part.layers["spliced"] = counts(n, 300, seed + 10)
        part.obsm["pca"] = random.random((n, 5))
        part.write_h5ad(folder / f"part{seed}.h5ad", compression=compression)
        parts.append(part)
    with Server(folder, name="atlas") as server:
        yield SimpleNamespace(address=server.address, folder=folder, cells=anndata.concat(parts), n=1003, server=server)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """40,000 cells in four files: more than gRPC's buffers hold, so a stream can be caught in the middle."""
    folder = tmp_path_factory.mktemp("large")
    x = write_files(folder, [10_000] * 4, genes=2_000, density=0.25).X
    packed = int(1.5 * x.nnz + 4 * (x.data > 15).sum() + 14 * 40_000)  # As docs/protocol.md lays rows out.
    return SimpleNamespace(folder=folder, X=x, n=40_000, stored=8 * x.nnz, packed=packed)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """A working folder for the examples and the docs: `data/` holds 1,500 cells, and `sequences.h5` some DNA."""
    import h5py

    from cellfeed_server.synthetic import plate

    folder, random = tmp_path_factory.mktemp("lab"), np.random.default_rng(0)
    (folder / "data").mkdir()
    for number in range(3):
        cells = plate(number, 500, 400, 100)
        cells.obs["perturbation"] = random.choice(["control", "KRAS", "TP53"], 500)
        cells.obs["tissue"], cells.obs["n_genes"] = random.choice(["lung", "gut"], 500), cells.X.getnnz(1) * 3
        cells.obsm["spatial"] = np.random.default_rng(number).random((500, 2))
        cells.raw = cells.copy()
        cells.write_h5ad(folder / "data" / f"plate{number}.h5ad")
    sequences = [
        "".join(random.choice(list("ACGT"), n, p=random.dirichlet([2] * 4))) for n in random.integers(200, 300, 900)
    ]
    with h5py.File(folder / "sequences.h5", "w") as file:
        file.update(sequence=np.array(sequences, "S"), chrom=np.array(["chr1", "chr2", "chr3"] * 300, "S"))
        file["target"] = np.float32([text.count("G") / len(text) for text in sequences])
    with Server(folder / "data") as server:
        yield SimpleNamespace(folder=folder, address=server.address)
