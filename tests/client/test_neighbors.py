"""Neighbours, against SciPy's distances and stored graphs."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import cellfeed
from cellfeed import Batches, Controls, Grouped, Log1p, Neighbors, RemoteDataset, Split
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, dense, fails, make_cells, public, usable

NEAREST = Neighbors("spatial", k=5)


def slide(n, seed):
    random = np.random.default_rng(seed)
    cells = make_cells(n, seed=seed, fov=pd.Categorical(random.choice(["a", "b", "c"], n)))
    cells.obsm["spatial"] = random.random((n, 2))
    cells.obsp["graph"] = sparse.random(n, n, min(6 / n, 1), "csr", np.float32, random)
    return cells


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    import anndata

    folder, parts = tmp_path_factory.mktemp("slides"), [slide(n, seed) for seed, n in enumerate([500, 3, 300])]
    for number, part in enumerate(parts):
        part.write_h5ad(folder / f"{number}.h5ad")
    cells = anndata.concat(parts, label="source", pairwise=True)
    with Server(folder) as server:
        yield SimpleNamespace(address=server.address, folder=folder, cells=cells)


def edges_of(batches, matrix):
    """For each cell, its neighbours and their weights, in order."""
    found = {}
    for batch in batches:
        rows, theirs = assert_rows([batch, batch["neighbors"]], matrix)
        source, target = dense(batch["edge_index"])
        assert theirs == sorted(set(theirs)) and set(source) == set(range(len(theirs)))
        assert source.dtype == np.int64
        for place, row in enumerate(rows):
            found[row] = np.array(theirs)[source[target == place]], dense(batch["edge_weight"])[target == place]
    return found


def assert_nearest(found, points, groups, candidates, k):
    for row, (theirs, distances) in found.items():
        others = np.flatnonzero((groups == groups[row]) & candidates & (np.arange(len(points)) != row))
        far = cdist(points[[row]], points[others])[0]
        np.testing.assert_allclose(distances, np.sort(far)[:k], rtol=1e-5)
        np.testing.assert_allclose(cdist(points[[row]], points[theirs.astype(int)])[0], distances, rtol=1e-5)
        assert len(set(theirs)) == len(theirs) and set(theirs) <= set(others)


@pytest.mark.parametrize("layout", ["csr", "dense", "scipy"])
@pytest.mark.parametrize("within", [None, ["feed_source", "fov"]])
def test_the_nearest_are_of_the_same_slide(slides, layout, within):
    cells = slides.cells
    neighbors = Neighbors("spatial", k=5, within=within)
    found = edges_of(RemoteDataset(slides.address, batch_size=37, layout=layout, neighbors=neighbors), cells.X)
    groups = cells.obs["source"].astype(str) + (cells.obs["fov"].astype(str) if within else "")
    assert len(found) == 803
    assert_nearest(found, cells.obsm["spatial"], groups.to_numpy(), np.ones(803, bool), 5)


@pytest.mark.parametrize("cross_split", [False, True])
def test_no_neighbour_is_held_out_unless_asked(slides, cross_split):
    cells, split = slides.cells, Split("train", {"val": ["D3", "D4"], "train": "rest"}, by="donor")
    options = {"batch_size": 64, "split": split, "where": "kind != 'NK'", "obs": ["feed_name"]}
    candidates = ((cells.obs["kind"] != "NK") & (cross_split | ~cells.obs["donor"].isin(["D3", "D4"]))).to_numpy()
    near = list(RemoteDataset(slides.address, neighbors=Neighbors("spatial", k=5, cross_split=cross_split), **options))
    assert_nearest(edges_of(near, cells.X), cells.obsm["spatial"], cells.obs["source"].to_numpy(), candidates, 5)
    assert near[0]["neighbors"]["obs"]["feed_name"] == cells.obs_names[near[0]["neighbors"]["index"].numpy()].tolist()
    stored = RemoteDataset(slides.address, neighbors=Neighbors(obsp="graph", cross_split=cross_split), **options)
    assert_stored(edges_of(stored, cells.X), cells.obsp["graph"], candidates)


def assert_stored(found, graph, candidates):
    graph = sparse.csr_matrix(graph)
    assert sum(len(theirs) for theirs, _ in found.values())
    for row, (theirs, weights) in found.items():
        kept = candidates[graph[row].indices]
        expected = dict(zip(graph[row].indices[kept], graph[row].data[kept].astype(np.float32), strict=True))
        assert dict(zip(theirs, weights, strict=True)) == expected


@pytest.mark.parametrize("kind", usable(["csc", "dense", "zarr", "soma"]))
def test_a_stored_graph_in_any_form(tmp_path, kind):
    cells = slide(120, 0)
    graph = cells.obsp["graph"]
    cells.obsp["graph"] = {"csc": graph.tocsc(), "dense": graph.toarray()}.get(kind, graph)
    if kind == "zarr":
        cells.write_zarr(tmp_path / "a")
    elif kind == "soma":
        write("soma", cells, tmp_path / "a")
    else:
        cells.write_h5ad(tmp_path / "a")
    with Server(tmp_path / "a") as server:
        assert cellfeed.connect(server.address).describe()["obsp"] == ["graph"]
        dataset = RemoteDataset(server.address, batch_size=50, neighbors=Neighbors(obsp="graph"))
        assert_stored(edges_of(dataset, cells.X), graph, np.ones(120, bool))


def test_public_slides_and_a_public_graph():
    import anndata
    import h5py

    with h5py.File(public("more/scvi_mpfc-starmap.loom")) as file:
        points, groups = file["col_attrs/Spatial_coordinates"][:], file["col_attrs/BatchID"][:, 0]
        matrix = file["matrix"][:].T
    with Server(public("more/scvi_mpfc-starmap.loom")) as server:
        neighbors = Neighbors("Spatial_coordinates", k=8, within="BatchID")
        found = edges_of(RemoteDataset(server.address, batch_size=512, neighbors=neighbors), matrix)
    assert len(found) == 3_704
    assert_nearest(found, points, groups, np.ones(3_704, bool), 8)
    cells = anndata.read_h5ad(public("anndatar_example.h5ad"))
    with Server(public("anndatar_example.h5ad")) as server:
        dataset = RemoteDataset(server.address, batch_size=16, neighbors=Neighbors(obsp="connectivities"))
        assert_stored(edges_of(dataset, cells.X), cells.obsp["connectivities"], np.ones(len(cells), bool))


def test_cells_at_one_spot_or_at_none(tmp_path):
    cells = slide(40, 0)
    cells.obsm["spatial"][:20] = 0.5
    cells.obsm["spatial"][39, 1] = np.nan
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path) as server:
        found = edges_of(RemoteDataset(server.address, batch_size=7, neighbors=NEAREST), cells.X)
    assert not len(found.pop(39)[0])
    assert_nearest(found, cells.obsm["spatial"], np.zeros(40), np.arange(40) < 39, 5)


def test_with_lists_controls_replicas_and_little_memory(slides):
    cells, everyone = slides.cells, np.ones(803, bool)
    with Server(slides.folder, memory="1MiB") as small:
        options = {"address": [slides.address, small.address], "neighbors": NEAREST}
        own = RemoteDataset(order=Batches([[1, 1, 700], [], [501]]), **options)
        sets = list(RemoteDataset(batch_size=40, order=Grouped("fov", 4, Controls("kind == 'B'", "fov")), **options))
        batches = [*own, own.take(range(800)), *sets]
        assert batches[1]["edge_index"].shape == (2, 0) and batches[0]["edge_index"].shape == (2, 15)
    assert_nearest(edges_of(batches, cells.X), cells.obsm["spatial"], cells.obs["source"].to_numpy(), everyone, 5)
    for batch in sets:
        rows, controls = assert_rows([batch, batch["controls"]], cells.X)
        assert cells.obs["fov"].iloc[rows].tolist() == cells.obs["fov"].iloc[controls].tolist()


def test_neighbours_go_through_the_steps_and_into_provenance(slides):
    record = RemoteDataset(slides.address, batch_size=9, neighbors=NEAREST, preprocess=[Log1p()]).provenance()
    theirs = next(iter(RemoteDataset.from_provenance(slides.address, json.loads(json.dumps(record)))))["neighbors"]
    np.testing.assert_allclose(dense(theirs["X"]), np.log1p(dense(slides.cells.X[theirs["index"].numpy()])), rtol=1e-6)


def test_a_graph_is_built_once_and_remembered(slides, tmp_path):
    read = []
    for _ in range(2):
        with Server(slides.folder, cache_dir=tmp_path) as server:
            options = {"batch_size": 803, "layer": None, "neighbors": Neighbors(obsp="graph")}
            batches = [next(iter(RemoteDataset(server.address, seed=seed, **options))) for seed in range(30)]
            assert {batch["edge_index"].shape for batch in batches} == {(2, slides.cells.obsp["graph"].nnz)}
            read.append(server.counters()["source_bytes"])
    assert read[1] < read[0] / 4 and read[0] < 2 * 8 * slides.cells.obsp["graph"].nnz + 40_000


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Neighbors(), "one of obsm"),
        (lambda: Neighbors("spatial"), "pass k="),
        (lambda: Neighbors(obsp="graph", k=3), "leave k out"),
        (lambda: Neighbors("spatial", k=10**6), "1,024"),
        (lambda: Neighbors("spacial", k=3), "did you mean 'spatial'"),
        (lambda: Neighbors(obsp="graf"), "did you mean 'graph'"),
        (lambda: Neighbors("spatial", k=3, within="FOV"), "did you mean 'fov'"),
    ],
)
def test_mistakes_are_named(slides, make, cause):
    with fails(cause):
        RemoteDataset(slides.address, batch_size=9, neighbors=make())


def test_neighbours_obey_the_filter_whatever_is_allowed(slides):
    options = {"batch_size": 803, "where": "donor != 'D3'", "allow": ["unfiltered_controls"]}
    (batch,) = RemoteDataset(slides.address, neighbors=NEAREST, **options)
    assert "D3" not in set(slides.cells.obs["donor"].iloc[batch["neighbors"]["index"].numpy()])


def test_sources_that_share_a_slides_name_get_advice(slides):
    with pytest.warns(cellfeed.Warning, match="add 'feed_source' to within"):
        RemoteDataset(slides.address, batch_size=8, neighbors=Neighbors("spatial", k=2, within="fov"))
