"""A folder serves all of its cells, each once, or is refused."""

import gzip
import shutil
import tarfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pyarrow as pa
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from tests.server.sources import parquet_writers as parquet
from tests.server.sources.gene_major_writers import V3_NAMES, put, write_loom, write_market
from tests.server.sources.test_stores import s3  # noqa: F401  (a fixture)
from tests.server.sources.writers import write
from tests.support import Server, flat, make_cells, run, whole

BARCODES = ["".join(letters) for letters in np.random.default_rng(0).choice(list("ACGT"), (30, 16))]
CELLS, OTHER = make_cells(30), make_cells(30, seed=1)
CELLS.obs_names = [f"{barcode}-1" for barcode in BARCODES]


def sorted_out(folder, **options):
    """The sources, and the files that cannot be served."""
    specs = expand(SourceSpec(path=str(folder), **options), unserved=(unserved := []))
    return [[one.path.removeprefix(f"{folder}/") for one in found] for found in (specs, unserved)]


def pack(archive, folder, keep=False, top=None):
    """With `top`, the members lie in a folder of that name."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    if archive.suffix == ".zip":
        shutil.make_archive(str(archive.with_suffix("")), "zip", folder)
    else:
        with tarfile.open(archive, "w" if archive.suffix == ".tar" else "w:gz") as tar:
            tar.add(folder, top or ".")
    if not keep:
        shutil.rmtree(folder)


def compress(path, keep=False):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    if not keep:
        path.unlink()


def test_cell_rangers_output_serves_its_cells_once(tmp_path):
    outs, spliced = tmp_path / "outs", CELLS.copy()
    for kind in ("filtered", "raw"):
        write_market(outs / f"{kind}_feature_bc_matrix", CELLS)
        write("10x-v3", CELLS, outs / f"{kind}_feature_bc_matrix.h5")
    h5py.File(outs / "molecule_info.h5", "w").close()
    for name in ("cloupe.cloupe", "analysis/umap/projection.csv", "web_summary.html", "possorted_genome_bam.bam"):
        put(outs / name, "something")
    pack(outs / "analysis.tar.gz", outs / "analysis")
    spliced.obs_names = [f"lung:{barcode}x" for barcode in BARCODES]
    (tmp_path / "velocyto").mkdir()
    write_loom(tmp_path / "velocyto/lung.loom", spliced)
    assert sorted_out(tmp_path) == [["outs/filtered_feature_bc_matrix.h5"], []]
    for kind in ("filtered", "raw"):
        (outs / f"{kind}_feature_bc_matrix.h5").unlink()
    assert sorted_out(tmp_path) == [["outs/filtered_feature_bc_matrix/matrix.mtx.gz"], []]


def test_files_of_one_name_are_twins_only_if_their_cells_are(tmp_path):
    for name, second in (("a", CELLS), ("b", OTHER)):
        CELLS[:20].write_h5ad(tmp_path / f"{name}.h5ad")
        write_loom(tmp_path / f"{name}.loom", second)
    write("10x-v3", OTHER, tmp_path / "GSM1_filtered_feature_bc_matrix.h5")
    write_market(tmp_path, OTHER, [f"GSM1_{name}" for name in V3_NAMES])
    assert sorted_out(tmp_path) == [["GSM1_filtered_feature_bc_matrix.h5", "a.h5ad", "b.h5ad", "b.loom"], []]


def test_what_has_no_cells_of_its_own_is_no_loss(tmp_path):
    data, work = tmp_path / "data", tmp_path / "work"
    write_market(data / "s1", OTHER)
    pack(data / "s1.tar.gz", data / "s1", keep=True, top="s1")
    pack(data / "s1.zip", data / "s1", keep=True)
    CELLS.write_h5ad(data / "lung.h5ad")
    compress(data / "lung.h5ad", keep=True)
    work.mkdir()
    shutil.copy(data / "lung.h5ad.gz", work)
    pack(data / "GSE1_RAW.tar", work)
    write_market(work, CELLS)
    pack(data / "lung_raw_feature_bc_matrix.tar.gz", work, top="raw_feature_bc_matrix")
    put(work / "train.py", "print()")
    put(work / "slide.png", "picture")
    pack(data / "things.zip", work, keep=True)
    pack(data / "more.tgz", work)
    for name in ("lung.rds", "lung_markers.rds", "notes.txt", "spatial.7z"):
        put(data / name, "something")
    h5py.File(data / "lung.h5seurat", "w").close()
    CELLS.obs.to_csv(data / "cell_counts.csv")
    CELLS.obs.assign(embedding=[[0.5, 1.5]] * 30).to_parquet(data / "annotations.parquet")
    OTHER.write_h5ad(data / "skin.h5ad.gz", compression="gzip")
    assert sorted_out(data) == [["lung.h5ad", "s1/matrix.mtx.gz", "skin.h5ad.gz"], []]


def test_cells_that_cannot_be_read_in_place_are_found(tmp_path):
    data, work = tmp_path / "data", tmp_path / "work"
    write_market(data / "filtered_feature_bc_matrix", CELLS)
    pack(data / "s1.tar.gz", data / "filtered_feature_bc_matrix", keep=True, top="filtered_feature_bc_matrix")
    write_market(work, OTHER)
    pack(data / "s2.tar.gz", work, keep=True, top="filtered_feature_bc_matrix")
    pack(data / "s3.zip", work)
    OTHER.write_h5ad(data / "s4.h5ad")
    compress(data / "s4.h5ad")
    for name in ("s5.RDS", "s6.7z", "s7_with_metadata.rds"):
        put(data / name, "something")
    h5py.File(data / "s8.h5seurat", "w").close()
    make_cells(200).to_df().T.to_csv(data / "s9_counts.csv.gz")
    parquet.write(pa.table({"ids": [[1, 2]], "amounts": [[3.0, 4.0]]}), data / "t.parquet")
    sources, unserved = sorted_out(data)
    assert sources == ["filtered_feature_bc_matrix/matrix.mtx.gz"]
    assert sorted(name[:2] for name in unserved) == [*(f"s{number}" for number in range(2, 10)), "t."]
    with pytest.raises(DataError, match=r"s3\.zip: it is an archive.*unpack it"):
        sorted_out(data / "*.zip")


def test_a_bucket_is_sorted_out_by_its_names(s3, monkeypatch, tmp_path):  # noqa: F811
    client, endpoint, env = s3
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    CELLS.write_h5ad(tmp_path / "a.h5ad")
    write_loom(tmp_path / "a.loom", CELLS)
    write_market(tmp_path / "b", OTHER)
    for name in ("a.rds", "b.tar.gz", "c.tar.gz", "d.h5ad.gz", "spatial.tar.gz"):
        put(tmp_path / name, "something")
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        client.upload_file(str(path), "cells", f"mixed/{path.relative_to(tmp_path)}")
    found = sorted_out("s3://cells/mixed", s3_endpoint=endpoint)
    assert found == [["a.h5ad", "b/matrix.mtx.gz"], ["c.tar.gz", "d.h5ad.gz"]]


def test_every_format_is_served_and_a_job_on_fewer_resumes(tmp_path):
    parts = [make_cells(30, seed=seed) for seed in range(5)]
    parts[0].write_h5ad(tmp_path / "a.h5ad")
    parts[4].write_h5ad(tmp_path / "e.h5ad")
    options = {"batch_size": 8, "order": cellfeed.Shuffle(), "layout": "scipy"}
    with Server(tmp_path) as server:
        job = cellfeed.RemoteDataset(server.address, **options)
        batches = iter(job)
        next(batches)
        state = job.state_dict()
        rest = flat(batches)
        write_market(tmp_path / "b", parts[1])
        write_loom(tmp_path / "c.loom", parts[2])
        parquet.write(parquet.tahoe_table(parts[3]), tmp_path / "d.parquet")
        parquet.write_genes(tmp_path / "gene_metadata.parquet", list(parts[3].var_names))
        server.reload()
        assert (whole(server.address)[1]["X"] != anndata.concat(parts).X).nnz == 0
        put(tmp_path / "f.rds", "something")
        server.reload()
        resumed = cellfeed.RemoteDataset(server.address, sources=state["sources"], **options)
        resumed.load_state_dict(state)
        assert flat(resumed) == rest


@pytest.mark.filterwarnings("ignore::cellfeed.Warning")
def test_cells_that_would_be_lost_are_refused_unless_that_is_meant(tmp_path):
    causes = {"zipped": r"b\.h5ad\.gz.*unpack it", "market": "barcodes is missing", "parquet": "gene table is missing"}
    for name in causes:
        (tmp_path / name).mkdir()
        CELLS.write_h5ad(tmp_path / name / "a.h5ad")
    OTHER.write_h5ad(tmp_path / "zipped/b.h5ad")
    compress(tmp_path / "zipped/b.h5ad")
    write_market(tmp_path / "market/b", OTHER).with_name("barcodes.tsv.gz").unlink()
    parquet.write(parquet.tahoe_table(OTHER), tmp_path / "parquet/b.parquet")
    datasets = {name: {"paths": [tmp_path / name]} for name in causes}
    with Server(datasets={**datasets, "skipping": {"paths": [tmp_path / "zipped"], "skip_bad": True}}) as server:
        for name, cause in causes.items():
            with pytest.raises(cellfeed.Error, match=f"(?s){cause}.*unserved_data"):
                whole(server.address, name)
            assert (whole(server.address, name, allow=["unserved_data"])[1]["X"] != CELLS.X).nnz == 0
        assert (whole(server.address, "skipping")[1]["X"] != CELLS.X).nnz == 0
    assert "unpack it" in run("inspect", tmp_path / "zipped").stdout


def test_a_drafted_config_loses_no_source(tmp_path):
    (data := tmp_path / "data").mkdir()
    parts = [make_cells(30, seed=seed) for seed in range(4)]
    logged = parts[1].copy()
    logged.layers["counts"], logged.X = logged.X, logged.X.log1p()
    logged.uns["log1p"] = {"base": None}
    parts[0].write_h5ad(data / "a.h5ad")
    logged.write_h5ad(data / "b.h5ad")
    put(data / "c.h5ad", "")
    run("inspect", data, "--write-config", draft := tmp_path / "cellfeed.toml")
    assert 'layer = "counts"' in draft.read_text()
    assert "c.h5ad: the file is empty" in run("serve", "--config", draft, "--listen", "127.0.0.1:0").stderr
    parts[2].write_h5ad(data / "c.h5ad")
    write_loom(data / "d.loom", parts[3])
    with Server(config=draft) as server:
        assert (whole(server.address)[1]["X"] != anndata.concat(parts).X).nnz == 0
