"""What R's writers leave in a file."""

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import cellfeed
from cellfeed_server.sources.base import CsrRows
from cellfeed_server.sources.formats.anndata import tables
from cellfeed_server.store import packing
from tests.server.sources.opened import cautions, column, matrix, opened
from tests.server.sources.writers import write
from tests.support import Server, make_cells, public, whole

NA = -(2**31)
LOGICAL = h5py.enum_dtype({"FALSE": 0, "TRUE": 1, "NA": 2}, "u1")
# Stored values, their attributes, and what they mean.
COLUMNS = {
    "enum": (np.array([0, 1, 2], LOGICAL), {}, [False, True, None]),
    "integer": (np.int32([5, NA, NA + 1]), {}, [5, None, NA + 1]),
    "big-endian": (np.array([5, NA, 0], ">i4"), {}, [5, None, 0]),
    "narrow logical": (np.int8([1, -128, 0]), {"storage.mode": "logical"}, [True, None, False]),
    "int8": (np.int8([1, -128, 2]), {}, [1, -128, 2]),
    "integer64": (np.int64([1, -(2**63), NA]), {"rhdf5-NA.OK": [1]}, [1, None, None]),
    "marked text": (np.array([b"a", b"NA", b"b"]), {"as.na": [1]}, ["a", None, "b"]),
    "text": (np.array([b"a", b"NA", b"b"]), {}, ["a", "NA", "b"]),
}


def edited(tmp_path, name, values, attributes=(), n=3):
    cells = make_cells(n, genes=3, x=np.zeros(n), label=pd.Categorical(["B"] * n, ["B", "NK", "T"]))
    cells.obs["flag"], cells.var["x"], cells.obsm["e"] = pd.array([True] * n, "boolean"), 0, np.zeros((n, 2))
    cells.write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        del file[name]
        file.create_dataset(name, data=values).attrs.update(attributes)
    return opened(tmp_path / "a.h5ad")


@pytest.mark.parametrize("kind", COLUMNS)
def test_missing_values_are_missing_in_obs_and_var(tmp_path, kind):
    values, attributes, expected = COLUMNS[kind]
    assert column(edited(tmp_path, "obs/x", values, attributes), "x") == expected
    var = edited(tmp_path, "var/x", values, attributes).layers["X"].var
    assert var.read("x", 0, 3).array.to_pylist() == expected


def test_a_missing_integer_is_missing_in_zarr(tmp_path):
    write("zarr2", make_cells(2, x=np.int32([NA, 4])), tmp_path / "a")
    assert zarr.open_array(tmp_path / "a/obs/x")[0] == NA
    assert column(opened(tmp_path / "a"), "x") == [None, 4]


def test_an_na_that_the_mask_leaves_out_is_not_true(tmp_path):
    assert column(edited(tmp_path, "obs/flag/values", np.array([0, 1, 2], LOGICAL)), "flag") == [False, True, None]


@pytest.mark.parametrize("codes", [np.int32([0, NA, 2]), np.float64([0, np.nan, 2])])
def test_an_na_code_is_missing_and_no_fault(tmp_path, codes):
    member = edited(tmp_path, "obs/label/codes", codes)
    assert column(member, "label") == ["B", None, "T"] and not cautions(member)


@pytest.mark.parametrize(
    ("codes", "expected", "found"),
    [
        ([1, -1, 2, 3], ["B", None], ["read_as"]),
        ([1, 3, 2, 0], ["NK", None], ["damaged_data"]),
        ([1, 3, 2, 4], ["NK", None], ["damaged_data"]),
        ([1, 1, 2, 2], ["NK", "NK"], []),
    ],
)
def test_codes_from_one_are_judged_on_the_whole_column(tmp_path, monkeypatch, codes, expected, found):
    monkeypatch.setattr(tables, "_FIRST_CODES", 1)
    monkeypatch.setattr(tables, "_SLAB", 2)
    member = edited(tmp_path, "obs/label/codes", np.int8(codes), n=4)
    assert member.column("label", 0, 2).array.to_pylist() == expected
    assert [finding.code for finding in member.source.findings] == found


def test_anndatar_has_one_column_that_counts_from_one():
    member = opened(public("more/anndatar_example.zarr.zip"))
    for name in member.source.obs.columns:
        column(member, name)
    assert list(cautions(member)) == [("column", "leiden")]


def test_an_na_in_a_matrix_or_obsm_is_refused(tmp_path):
    member = edited(tmp_path, "X", np.int32([[1, NA, 0]] * 3))
    assert "R's NA" in cautions(member)["layer", "X"]
    member = edited(tmp_path, "obsm/e", np.int32([[1, NA]] * 3))
    with pytest.raises(cellfeed.Error, match="obsm/e holds -2147483648, which is R's NA"):
        member.source.obsm["e"].slice(0, 3)


@pytest.mark.parametrize("values", [[NA], [1] * 40 + [NA], [70_000, NA] * 20, [*range(70_000, 70_400), NA]])
@pytest.mark.parametrize("dtype", ["i4", "i8", "f4", "f8"])
def test_an_na_is_found_in_every_form_of_packed_row(values, dtype):
    def packed(row):
        block = CsrRows(np.array([0, 0, len(row)]), np.arange(len(row)), np.array(row, dtype))
        return packing.pack(block, 500, None, 500, dtype, refuse_na=True)

    packed([-5 if value == NA else value for value in values])
    with pytest.raises(cellfeed.Error, match="R's NA"):
        packed(values)


def test_an_na_that_sampling_misses_reaches_no_batch_and_no_sum_even_after_a_restart(tmp_path):
    cells = make_cells(400)
    cells.X = cells.X.astype(np.int32)
    cells.X.data[cells.X.indptr[20]] = NA
    datasets = {kind: {"sources": [write(kind, cells, tmp_path / kind)]} for kind in ("h5ad", "h5ad-csc", "zarr2")}
    make_cells(5, seed=1).write_h5ad(tmp_path / "floats")
    datasets["widened"] = {"paths": [tmp_path / "h5ad", tmp_path / "floats"]}
    for _ in range(2):
        with Server(datasets=datasets, cache_dir=tmp_path / "cache") as server:
            for name in datasets:
                for options in ({}, {"where": "feed_total > 0"}):
                    with pytest.raises(cellfeed.Error, match=r"R's NA.*floats with NaN"):
                        whole(server.address, name, **options)


def test_the_na_that_r_writes_to_matrix_market_is_nan(tmp_path):
    (tmp_path / "matrix.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 1 2\n1 1 1e308\n2 1 3\n")
    (tmp_path / "barcodes.tsv").write_text("AAAC\n")
    (tmp_path / "features.tsv").write_text("E1\tA\nE2\tB\n")
    np.testing.assert_array_equal(matrix(opened(tmp_path / "matrix.mtx")), [[np.nan, 3]])


def test_feature_types_that_count_from_one_choose_the_right_genes(tmp_path):
    cells = make_cells(3, genes=["CD4 protein", "CD4"])
    cells.var["feature_types"] = pd.Categorical(["Antibody Capture", "Gene Expression"])
    cells.write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        file["var/feature_types/codes"][:] += 1
    assert opened(tmp_path / "a.h5ad").layers["X"].genes.names.to_pylist() == ["CD4"]


def test_labels_that_count_from_one_are_served_and_selected_rightly(tmp_path):
    edited(tmp_path, "obs/label/codes", np.int32([3, NA, 1, 2]), n=4)
    with Server(tmp_path / "a.h5ad") as server, pytest.warns(cellfeed.Warning, match="count from 1"):
        assert whole(server.address, obs=[cellfeed.Text("label")])[1]["obs"]["label"] == ["T", "", "B", "NK"]
        assert whole(server.address, where="label == 'B'")[1]["index"].tolist() == [2]
