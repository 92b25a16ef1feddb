"""Cells that two sources hold are found by their content, and cells that only look alike are served."""

import re
import shutil

import anndata
import h5py
import numpy as np
import pytest

import cellfeed
from cellfeed import Controls, Grouped, RemoteDataset, Split
from cellfeed._overlap import overlap
from tests.server.checks.refusals import Shelf, normalised, refused, sample, with_values
from tests.support import Server, told, whole

LARGE = 15_000  # Cells in a part. Three such sources are too many to hash.


def renamed(cells, names="x{}"):
    cells = cells.copy()
    cells.obs_names = [names.format(i) for i in range(cells.n_obs)]
    return cells


def shuffled(cells):
    return cells[np.random.default_rng(0).permutation(cells.n_obs)].copy()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    shelf = Shelf(tmp_path_factory.mktemp("copies"))
    a, b = sample(seed=0, drug=["none"] * 200), sample(seed=1, drug=["x"] * 200)
    both = anndata.concat([a, b])
    shelf.add("suffixed", a, b, anndata.concat({"a": a, "b": b}, index_unique="-"))
    shelf.add("shuffled", a, renamed(shuffled(both)))
    shelf.add("other genes", a, renamed(shuffled(both))[:, ::-1][:, :300].copy())
    shelf.add("other format", a, renamed(shuffled(both)), kind=["h5ad-csc", "h5ad-dense"])
    shelf.add("logs", a, renamed(with_values(both, np.log1p(normalised(both)))), allow="mixed_scales")
    shelf.add("controls", a, renamed(a), b)
    one, other, third = (sample(LARGE, seed) for seed in range(3))
    merge = anndata.concat([one, other])
    depths = np.asarray(merge.X.sum(1)).ravel()
    filtered = merge[(depths > np.quantile(depths, 0.02)) & (depths < np.quantile(depths, 0.98))]
    shelf.add("large", one, third, renamed(shuffled(merge)))
    shelf.add("large, filtered", one, third, renamed(filtered.copy()))
    shelf.add("large, by name", one, third, anndata.concat({"a": one, "b": other}, index_unique="_")[:, 50:].copy())
    shelf.add("large, other genes", one, third, renamed(merge)[:, 50:].copy())
    shelf.add("large, by column", one, third, renamed(merge), kind="h5ad-csc")
    barcodes = ["".join(letters) for letters in np.random.default_rng(0).choice(list("ACGT"), (2 * LARGE, 16))]
    part, relabelled = one.copy(), merge[:, 50:].copy()
    part.obs_names = [f"{barcode}-1" for barcode in barcodes[:LARGE]]
    relabelled.obs_names = [f"GSM1234567_patient_01_{barcode}_lung" for barcode in barcodes]
    shelf.add("large, by barcode", part, third, shuffled(relabelled))
    shelf.add("large, distinct", one, other, third)
    shelf.add("barcodes", renamed(a, "AAAC{}-1"), renamed(b, "AAAC{}-1"))
    droplets = [with_values(part, np.eye(200, 400)) for part in (a, b)]
    shelf.add(
        "droplets", *(anndata.concat([part, renamed(empty)]) for part, empty in zip((a, b), droplets, strict=True))
    )
    with Server(datasets=shelf) as server:
        yield server.address


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, 200) for name in ("suffixed", "shuffled", "other genes", "other format", "logs")),
        *((name, LARGE) for name in ("large", "large, filtered", "large, by name", "large, by barcode")),
        *((name, LARGE) for name in ("large, other genes", "large, by column")),
    ],
)
def test_a_merge_beside_its_part_is_refused_with_about_how_many_cells(address, name, cells):
    with refused("same_cells", match="'0', '[12]': they hold the same cells") as caught:
        RemoteDataset(address, name, batch_size=10)
    assert 0.4 * cells <= int(re.search(r"about ([\d,]+)", str(caught.value))[1].replace(",", "")) <= cells
    assert "same_cells" in [finding["code"] for finding in cellfeed.connect(address).describe(name)["findings"]]


@pytest.mark.parametrize("name", ["large, distinct", "barcodes", "droplets"])
def test_equal_barcodes_and_equal_near_empty_rows_are_no_copies(address, name):
    with told():
        assert whole(address, name)[0].n_cells >= 400


def test_copies_on_two_sides_of_a_split_are_refused(address):
    with refused("same_cells"):
        whole(address, "suffixed", split=Split("val", {"val": ["2"], "train": "rest"}, "feed_source"))


@pytest.mark.parametrize(
    ("name", "options", "cells"),
    [
        ("suffixed", {"where": "feed_source != '2'"}, 400),
        ("suffixed", {"sources": ["0", "1"]}, 400),
        ("shuffled", {"where": "feed_source == '0' or drug == 'x'"}, 400),
        ("large, by name", {"rows": [*range(2 * LARGE), *range(3 * LARGE, 4 * LARGE)]}, 3 * LARGE),
    ],
)
def test_a_selection_that_holds_each_cell_once_is_served(address, name, options, cells):
    assert whole(address, name, **options)[0].n_cells == cells


@pytest.mark.parametrize("select", [lambda id_: {"sources": [id_]}, lambda id_: {"where": f"feed_source == '{id_}'"}])
def test_a_stream_overlaps_one_that_has_copies_of_its_cells(address, select):
    a, b, merged = (RemoteDataset(address, "suffixed", batch_size=10, **select(id_)) for id_ in "012")
    assert [str(finding.cause) for finding in overlap(merged, b, "they")] == ["they share 200 cells"]
    assert not list(overlap(a, b, "they"))


def test_streams_of_two_servers_overlap_where_one_has_the_others_sources(tmp_path):
    for number in range(2):
        sample(seed=number).write_h5ad(tmp_path / f"{number}.h5ad")
    with Server(tmp_path) as both, Server(tmp_path / "1.h5ad") as one:
        everything, last = (RemoteDataset(server.address, batch_size=10) for server in (both, one))
        for pair in ((everything, last), (last, everything)):
            assert [finding.cause for finding in overlap(*pair, "they")] == ["they share 200 cells"]
        assert not list(overlap(RemoteDataset(both.address, batch_size=10, rows=range(200)), last, "they"))


def test_copies_among_the_controls_are_refused(address):
    order = Grouped("drug", 10, Controls("drug == 'none'"))
    with refused("same_cells"):
        RemoteDataset(address, "controls", batch_size=10, where="drug == 'x'", order=order)


def test_a_merge_is_found_among_over_a_thousand_files(tmp_path):
    cells = sample(1_050 * 6)
    cells[:6].write_h5ad(first := tmp_path / "0000.h5ad")
    for number in range(1, 1_050):  # anndata would take many times as long.
        own = slice(6 * number, 6 * number + 6)
        part = cells.X[own]
        with h5py.File(shutil.copy(first, tmp_path / f"{number:04}.h5ad"), "r+") as file:
            file["obs/_index"][:] = cells.obs_names[own].tolist()
            for name in ("data", "indices", "indptr"):
                del file["X"][name]
                file["X"][name] = getattr(part, name)
    renamed(cells).write_h5ad(tmp_path / "all.h5ad")
    with Server(tmp_path) as server:
        with refused("same_cells", match="all.h5ad"):
            whole(server.address)
        assert whole(server.address, where="feed_source != 'all.h5ad'")[0].n_cells == cells.n_obs
