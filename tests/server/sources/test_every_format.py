"""One suite, run on the same cells in every format."""

import os
import shutil
from types import SimpleNamespace

import anndata
import numpy as np
import pytest

import cellfeed
from cellfeed import RemoteDataset, Shuffle
from tests.server.sources.writers import WRITERS, write
from tests.support import Server, assert_rows, counts, indices, labels, make_cells, usable, whole

pytestmark = pytest.mark.xdist_group("formats")
ANNOTATED = [kind for kind in WRITERS if kind.startswith(("h5ad", "zarr", "soma"))]


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("formats"), make_cells(150, genes=2_300, density=0.03)
    cells.X = (cells.X.multiply(np.arange(150)[:, None] % 50 < 49)).tocsr().astype(np.float32)
    cells.X.eliminate_zeros()
    cells.layers["spliced"], cells.obsm["X_pca"] = (
        counts(150, 2_300, 5, 0.01),
        np.random.default_rng(0).random((150, 3)),
    )
    cells.raw = make_cells(150, genes=[f"r{i}" for i in range(40)], seed=3)
    cells.raw = anndata.AnnData(cells.raw.X, obs=cells.obs[[]], var=cells.raw.var)
    # The names say nothing of the formats.
    sources = {kind: write(kind, cells, folder / f"source{number}") for number, kind in enumerate(usable(WRITERS))}
    datasets = {kind: {"sources": [{**source, "id": "same"}]} for kind, source in sources.items()}
    with Server(datasets=datasets) as roomy, Server(datasets=datasets, memory="1MiB") as tight:
        yield SimpleNamespace(cells=cells, sources=sources, address=roomy.address, tight=tight.address)


@pytest.mark.parametrize("kind", WRITERS)
def test_batches_are_identical_whatever_the_format_or_the_cache(formats, kind):
    for options in ({"order": Shuffle(4, 32)}, {"order": Shuffle(1), "rows": range(3, 150, 7)}):
        expected = indices(RemoteDataset(formats.address, "h5ad", batch_size=16, layout="scipy", **options))
        for address in (formats.tight, formats.address):
            batches = RemoteDataset(address, kind, batch_size=16, layout="scipy", **options)
            assert assert_rows(batches, formats.cells.X) == expected


@pytest.mark.parametrize("kind", WRITERS)
def test_genes_and_cells_have_their_names(formats, kind):
    cells, batch = whole(formats.address, kind, obs=["feed_name", "feed_total"])
    assert cells.genes == ([str(i) for i in range(2_300)] if "tiledb" in kind else list(formats.cells.var_names))
    numbered = kind in ("tiledb", "tiledb-dense", "cellarr")
    assert batch["obs"]["feed_name"] == ([str(i) for i in range(150)] if numbered else list(formats.cells.obs_names))
    np.testing.assert_array_equal(batch["obs"]["feed_total"], formats.cells.X.sum(1).A1)


@pytest.mark.parametrize("kind", [*ANNOTATED, "cellarr"])
def test_columns_and_filters(formats, kind):
    cells, batch = whole(formats.address, kind, obs=["kind", "depth"], where="kind != 'B' and depth >= 250.5")
    expected = formats.cells.obs.query("kind != 'B' and depth >= 250.5")
    assert labels(cells, batch, "kind") == list(expected["kind"])
    assert batch["obs"]["depth"].tolist() == list(expected["depth"])


@pytest.mark.parametrize("kind", ANNOTATED)
def test_layers_raw_and_obsm(formats, kind):
    _, batch = whole(formats.address, kind, layers=["spliced"], obsm=["X_pca"])
    assert (batch["layers"]["spliced"] != formats.cells.layers["spliced"]).nnz == 0
    np.testing.assert_array_equal(batch["obsm"]["X_pca"], formats.cells.obsm["X_pca"])
    cells, batch = whole(formats.address, kind, layer="raw")
    assert cells.genes == list(formats.cells.raw.var_names)
    assert_rows([batch], formats.cells.raw.X)


def test_a_state_moves_between_formats(formats):
    state = RemoteDataset(formats.address, "h5ad", batch_size=16, layout="scipy").state_dict(steps_done=9)
    for kind in ("h5ad-gzip", "h5ad-dense", "zarr3-sharded"):
        cells = RemoteDataset(formats.address, kind, batch_size=16, layout="scipy")
        cells.load_state_dict(state)
        assert [len(batch) for batch in indices(cells)] == [6]


def test_mixed_formats_with_different_genes_equal_an_outer_concat(tmp_path):
    kinds, names = ["h5ad-csc", "zarr2", "soma", "10x-v3", "cellarr"], np.array([f"G{i}" for i in range(2_500)])
    kinds = [kind if usable([kind]) else "h5ad" for kind in kinds]
    random = np.random.default_rng(0)
    parts = [make_cells(40, genes=random.permutation(names)[:2_200], seed=seed, density=0.02) for seed in range(5)]
    sources = [
        {**write(kind, part, tmp_path / str(i)), "id": f"s{4 - i}"}
        for i, (kind, part) in enumerate(zip(kinds, parts, strict=True))
    ]
    with Server(datasets={join: {"sources": sources, "join": join} for join in ("union", "intersection")}) as server:
        for join, how in (("union", "outer"), ("intersection", "inner")):
            expected = anndata.concat(parts, join=how)
            cells, batch = whole(
                server.address, join, obs=["kind", "depth", "feed_source", "feed_total"], allow=["missing_numbers"]
            )
            assert cells.genes == sorted(expected.var_names)
            assert_rows([batch], expected[:, cells.genes].X)
            np.testing.assert_array_equal(
                batch["obs"]["feed_total"], np.concatenate([part.X.sum(1).A1 for part in parts])
            )
            measured = cells.measured[batch["obs"]["feed_source"][::40]]
            np.testing.assert_array_equal(measured, [np.isin(cells.genes, part.var_names) for part in parts])
        lacking = np.arange(200) // 40 == 3
        assert labels(cells, batch, "kind") == [
            None if n[1] == "3" else parts[int(n[1])].obs["kind"][n] for n in expected.obs_names
        ]
        np.testing.assert_array_equal(batch["obs_missing"]["depth"], lacking)
        columns = cellfeed.connect(server.address).describe("union")["columns"]
        assert {column["name"]: column["missing_in"] for column in columns}["kind"] == ["s1"]


def _cut_short(path):
    largest = max(
        (file for file in [path, *path.rglob("*")] if file.is_file() and "raw" not in file.parts[-4:]),
        key=os.path.getsize,
    )
    os.truncate(largest, largest.stat().st_size // 2)


def test_a_source_that_changes_is_named_and_other_datasets_go_on(tmp_path):
    cells, other = make_cells(300, genes=400, density=0.3), make_cells(300, genes=400, seed=1, density=0.3)

    def delete(kind, path):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    def replace(kind, path):
        delete(kind, path)
        write(kind, other, path)

    changes = {"deleted": delete, "replaced": replace, "cut": lambda kind, path: _cut_short(path)}
    cases = {
        f"{kind}.{name}": (kind, change)
        for kind in usable(["h5ad", "zarr2", "soma", "tiledb"])
        for name, change in changes.items()
    }
    datasets = {name: {"sources": [write(kind, cells, tmp_path / name)]} for name, (kind, _) in cases.items()}
    datasets["steady"] = {"sources": [write("h5ad", cells, tmp_path / "steady")]}
    with Server(datasets=datasets) as server:
        for name, (kind, change) in cases.items():
            stream = RemoteDataset(server.address, name, batch_size=50, layout="scipy")
            change(kind, tmp_path / name)
            with pytest.raises(cellfeed.Error, match=f"'{name}': {name}: "):
                assert_rows(stream, cells.X)
            assert (
                len(assert_rows(RemoteDataset(server.address, "steady", batch_size=50, layout="scipy"), cells.X)) == 6
            )


def test_a_file_overwritten_in_mid_stream_never_gives_a_wrong_row(tmp_path):
    cells = make_cells(6_000, genes=2_000, density=0.1)
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path, memory="1MiB") as server:
        batches = iter(
            RemoteDataset(server.address, batch_size=100, order=Shuffle(64, 256), repeat=True, layout="scipy")
        )
        next(batches)
        make_cells(6_000, genes=2_000, seed=1, density=0.1).write_h5ad(tmp_path / "a.h5ad")
        with pytest.raises(cellfeed.Error, match=r"a\.h5ad: it was changed"):
            assert_rows(batches, cells.X)
