"""A vendor's output folder serves each cell once."""

import h5py
import pytest

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.findings import Findings

RAW, FILTERED, MOLECULES = "raw_feature_bc_matrix.h5", "filtered_feature_bc_matrix.h5", "molecule_info.h5"
BINS = [f"binned_outputs/square_{size:03}um/" for size in (8, 2, 16)]
# What is served, and what is passed over.
FOLDERS = {
    "count": (
        [f"outs/{FILTERED}"],
        [f"outs/{RAW}", f"outs/{MOLECULES}", "outs/analysis/analysis.h5", "SC_RNA_COUNTER_CS/fork0/files/matrix.h5"],
    ),
    "count v2": (["filtered_gene_bc_matrices_h5.h5"], ["raw_gene_bc_matrices_h5.h5", MOLECULES]),
    "multi": (
        [f"per_sample_outs/{sample}/count/sample_{FILTERED}" for sample in "ab"],
        [f"multi/count/{name}" for name in (RAW, f"raw_{MOLECULES}", "raw_probe_bc_matrix.h5")]
        + [f"per_sample_outs/a/count/sample_{name}" for name in (RAW, MOLECULES, "raw_probe_bc_matrix.h5")],
    ),
    "multi with a pooled matrix": ([f"per_sample_outs/a/sample_{FILTERED}"], [RAW, FILTERED]),
    "arc": ([FILTERED], [RAW, f"gex_{MOLECULES}"]),
    "atac": (["filtered_peak_bc_matrix.h5"], ["raw_peak_bc_matrix.h5", "filtered_tf_bc_matrix.h5"]),
    "visium hd": ([BINS[0] + FILTERED], [BINS[0] + RAW, BINS[1] + FILTERED, BINS[2] + FILTERED, "feature_slice.h5"]),
    "segmented": (
        ["segmented_outputs/filtered_feature_cell_matrix.h5"],
        ["segmented_outputs/raw_feature_cell_matrix.h5", BINS[0] + FILTERED],
    ),
    "xenium": (
        ["cell_feature_matrix.h5"],
        [f"{name}.zarr.zip" for name in ("cells", "transcripts", "analysis", "cell_feature_matrix")],
    ),
    "geo": ([f"GSM1_{FILTERED}", f"GSM2_{RAW}"], [f"GSM1_{RAW}", f"GSM1_{MOLECULES}"]),
    "only raw": ([f"a/{RAW}", f"b/{FILTERED}"], []),
    "a user's own names": (["analysis.h5", "cells.zarr.zip", "x.h5", "x_filtered.h5"], []),
}


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        h5py.File(folder / name, "w").close()


def served(path, findings=None):
    return [spec.path for spec in expand(SourceSpec(path=str(path)), findings)]


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_serves_its_filtered_matrices_and_lists_the_rest(tmp_path, kind):
    wanted, others = FOLDERS[kind]
    fill(tmp_path, wanted + others)
    findings = Findings()
    assert served(tmp_path, findings) == [str(tmp_path / name) for name in wanted]
    assert [note.subject for note in findings] == [None] * bool(others)
    for name in others:
        assert name in str(next(iter(findings)))
        assert served(tmp_path / name) == [str(tmp_path / name)]


def test_a_glob_serves_raw_matrices_unless_it_also_matches_the_filtered(tmp_path):
    fill(tmp_path, [RAW, FILTERED, MOLECULES])
    assert served(tmp_path / "raw*") == [str(tmp_path / RAW)]
    assert served(tmp_path / "*.h5") == [str(tmp_path / FILTERED)]
    with pytest.raises(DataError, match="molecules, not cells"):
        served(tmp_path / "mol*")


def test_cellbender_is_known_by_its_content(tmp_path):
    fill(tmp_path, ["x.h5", "x_posterior.h5"])
    with h5py.File(tmp_path / "x_filtered.h5", "w") as file:
        file["droplet_latents/cell_probability"] = [1.0]
    assert served(tmp_path) == [str(tmp_path / "x_filtered.h5")]
