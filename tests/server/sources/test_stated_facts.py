"""What a file says of its own data: that X is logs, and that labels have an order."""

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.server.sources import parquet_writers
from tests.server.sources.opened import opened
from tests.server.sources.writers import write
from tests.support import make_cells

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
STAGES = ["E8.5", "E9.5", "E12.5"]


def staged():
    return make_cells(6, stage=pd.Categorical(["E12.5", "E8.5", "E9.5"] * 2, STAGES, ordered=True))


def assert_ordered(member, name="stage"):
    array = member.column(name, 0, 6).array
    assert array.type.ordered and array.dictionary.to_pylist() == STAGES
    assert array.to_pylist() == list(staged().obs["stage"])
    assert member.column(name, 0, 0).array.type.ordered


@pytest.mark.parametrize("kind", ["h5ad", "zarr2", "zarr3-dense"])
def test_scanpys_mark_of_logs_is_seen(tmp_path, kind):
    cells = make_cells(6)
    assert not opened(**write(kind, cells, tmp_path / "counts")).source.said_log_base
    cells.uns["log1p"] = {"base": None}
    assert opened(**write(kind, cells, tmp_path / "logs")).source.said_log_base


@pytest.mark.parametrize("kind", ["h5ad", "zarr2", "zarr3-dense", "soma"])
def test_ordered_labels_keep_their_order(tmp_path, kind):
    member = opened(**write(kind, staged(), tmp_path / "a"))
    assert_ordered(member)
    assert not member.column("kind", 0, 6).array.type.ordered


def test_ordered_labels_keep_their_order_as_anndata_07_wrote_them(tmp_path):
    staged().write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        obs = file["obs"]
        obs["__categories/stage"], codes = np.array(STAGES, "S"), obs.pop("stage")["codes"][:]
        obs["__categories/stage"].attrs["ordered"] = True
        obs.create_dataset("stage", data=codes).attrs["categories"] = obs["__categories/stage"].ref
    assert_ordered(opened(tmp_path / "a.h5ad"))


def test_ordered_labels_keep_their_order_across_row_groups(tmp_path):
    cells = staged()
    table = (
        parquet_writers.tahoe_table(cells).drop_columns("stage").append_column("stage", pa.array(cells.obs["stage"]))
    )
    parquet_writers.write_genes(tmp_path / "gene_metadata.parquet", list(cells.var_names))
    assert_ordered(opened(parquet_writers.write(table, tmp_path / "a.parquet", row_group_size=2)))


def test_ordered_labels_keep_their_order_in_cellarr(tmp_path):
    import tiledb

    write("cellarr", staged(), tmp_path / "a")
    tiledb.remove(table := str(tmp_path / "a/cell_metadata"))
    tiledb.from_pandas(table, staged().obs.reset_index(drop=True))
    assert_ordered(opened(tmp_path / "a"))


def test_a_modality_keeps_both_facts_when_it_is_realigned(tmp_path):
    mudata = pytest.importorskip("mudata")
    rna = staged()[::-1].copy()
    rna.uns["log1p"] = {"base": None}
    mudata.MuData({"prot": make_cells(6, genes=["CD4"]), "rna": rna}).write_h5mu(tmp_path / "a.h5mu")
    member = opened(tmp_path / "a.h5mu")
    assert_ordered(member)
    assert member.source.said_log_base and not opened(tmp_path / "a.h5mu", modality="prot").source.said_log_base
