"""What R's writers leave in a file."""

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from cellfeed_server.sources.anndata import tables
from tests.server.sources.opened import cautions, column, matrix, opened
from tests.server.sources.writers import write
from tests.support import make_cells, public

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
    var = edited(tmp_path, "var/x", values, attributes).views["X"].var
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


@pytest.mark.parametrize(("codes", "told"), [([1, 1, 2, 3], True), ([1, 3, 2, 0], False), ([1, 1, 2, 2], False)])
def test_codes_from_one_are_judged_on_the_whole_column(tmp_path, monkeypatch, codes, told):
    monkeypatch.setattr(tables, "_SLAB", 2)
    member = edited(tmp_path, "obs/label/codes", np.int8(codes), n=4)
    member.column("label", 0, 2)
    assert ("count from 1" in cautions(member).get(("column", "label"), "")) == told


def test_anndatar_has_one_column_that_counts_from_one():
    member = opened(public("more/anndatar_example.zarr.zip"))
    for name in member.source.obs.columns:
        column(member, name)
    assert list(cautions(member)) == [("column", "leiden")]


def test_an_na_in_a_matrix_or_obsm_is_told(tmp_path):
    member = edited(tmp_path, "X", np.int32([[1, NA, 0]] * 3))
    matrix(member)
    assert "R's NA" in cautions(member)["layer", "X"]
    member = edited(tmp_path, "obsm/e", np.int32([[1, NA]] * 3))
    member.source.obsm["e"].slice(0, 3)
    assert "R's NA" in cautions(member)["obsm", "e"]


def test_feature_types_that_count_from_one_are_told_to_every_reader_of_the_matrix(tmp_path):
    cells = make_cells(3, genes=2)
    cells.var["feature_types"] = pd.Categorical(["Antibody Capture", "Gene Expression"])
    cells.write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        file["var/feature_types/codes"][:] += 1
    assert "count from 1" in cautions(opened(tmp_path / "a.h5ad"))["matrix", ""]
