"""A folder serves all of its cells, each once, or is refused."""

import gzip
import shutil
import tarfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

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


def write_rds(path, kind="Seurat", size=200):
    path.write_bytes(gzip.compress(b"X\n" + bytes(size) + kind.encode()))


def write_prefixed(folder, prefix, cells):
    write_market(folder, cells, [f"{prefix}{name}" for name in V3_NAMES])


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


def test_each_of_many_pairs_is_compared(tmp_path):
    for number in range(16):
        CELLS.write_h5ad(tmp_path / f"s{number:02}.h5ad")
        write_prefixed(tmp_path, f"s{number:02}_", OTHER if number == 1 else CELLS)
    sources, unserved = sorted_out(tmp_path)
    assert len(sources) == 17 and "s01_matrix.mtx.gz" in sources and not unserved


def test_a_few_cells_stand_for_raw_droplets_but_not_for_a_filtered_matrix(tmp_path):
    cells = make_cells(400)
    droplets = cells.copy()
    droplets.X = scipy.sparse.vstack([cells.X[:20], scipy.sparse.csr_matrix((380, 60), dtype=cells.X.dtype)]).tocsr()
    for name, matrix in (("lung_", cells), ("skin_raw_", cells), ("gut_", droplets), ("eye_", cells)):
        cells[:20].write_h5ad(tmp_path / f"{name.partition('_')[0]}.h5ad")
        write_prefixed(tmp_path, name, matrix)
    cells[:300].write_h5ad(tmp_path / "eye_filtered.h5ad")
    assert sorted_out(tmp_path) == [sorted(path.name for path in tmp_path.glob("*.h5ad")), ["lung_matrix.mtx.gz"]]
    datasets = {"both": {"paths": [tmp_path / "lung*"]}, "one": {"paths": [tmp_path / "lung_matrix.mtx.gz"]}}
    with Server(datasets=datasets) as server:
        with pytest.raises(cellfeed.Error, match=r"(?s)lung_matrix.*lung\.h5ad has only 20 of its 400.*unserved_data"):
            whole(server.address, "both")
        assert (whole(server.address, "one")[1]["X"] != cells.X).nnz == 0


@pytest.mark.parametrize("prefix", ["", "cell_"])
def test_numbered_names_make_no_twins(tmp_path, prefix):
    one, other = CELLS.copy(), OTHER.copy()
    one.obs_names = other.obs_names = [f"{prefix}{number}" for number in range(30)]
    one.write_h5ad(tmp_path / "adata.h5ad")
    write_market(tmp_path, other)
    assert sorted_out(tmp_path) == [["adata.h5ad", "matrix.mtx.gz"], []]


def test_a_matrix_saved_as_text_is_told_from_other_tables_by_its_lines(tmp_path):
    random = np.random.default_rng(0)
    served, other = make_cells(150, genes=120), make_cells(150, genes=120, seed=1).to_df()
    served.write_h5ad(tmp_path / "adata.h5ad")
    matrices = {
        "GSM123_lung.csv.gz": other.T,
        "counts.csv": other,
        "few.tsv": other[:30].T.set_axis(BARCODES, axis=1),
        "logs.txt.bz2": np.log1p(other),
        "lung_counts.csv": other.T.astype(int).add([1] + [0] * 119, axis=0),
    }
    tables = {
        "input.csv": served.to_df().T,
        "latent.csv": pd.DataFrame(random.normal(size=(150, 128)).round()),
        "qc.tsv": pd.DataFrame(random.poisson(0.5, (150, 25))),
        "markers.csv": pd.DataFrame(random.random((150, 120)) * 9),
        "guides.csv": pd.DataFrame(np.eye(150, dtype=int)),
    }
    for name, table in (matrices | tables).items():
        table.to_csv(tmp_path / name, sep="," if ".csv" in name else "\t")
    put(tmp_path / "empty.csv", "")
    assert sorted_out(tmp_path) == [["adata.h5ad"], list(matrices)]
    anndata.AnnData(other).write_h5ad(tmp_path / "GSM123_lung.h5ad")
    assert sorted_out(tmp_path)[1] == ["few.tsv"]


def test_a_compressed_file_gives_way_only_to_its_own_name(tmp_path):
    CELLS.write_h5ad(tmp_path / "adata.h5ad")
    OTHER.write_h5ad(tmp_path / "counts.h5ad")
    compress(tmp_path / "counts.h5ad", keep=True)
    assert sorted_out(tmp_path) == [["adata.h5ad", "counts.h5ad"], []]
    (tmp_path / "counts.h5ad").unlink()
    assert sorted_out(tmp_path) == [["adata.h5ad"], ["counts.h5ad.gz"]]


def test_an_r_object_is_refused_only_on_a_sign_of_cells(tmp_path):
    (data := tmp_path / "data").mkdir()
    CELLS.write_h5ad(data / "a.h5ad")
    write_rds(data / "de_results.rds", "data.frame", 1 << 20)
    write_rds(data / "large.rds", size=5 << 20)
    write_rds(data / "sparse.rds", "dgCMatrix")
    put(data / "packed.qs", "something" * 10_000)
    put(data / "settings.qs", "something")
    put(tmp_path / "work/fit.rds", "something")
    pack(data / "things.zip", tmp_path / "work")
    assert sorted_out(data) == [["a.h5ad"], ["large.rds", "packed.qs", "sparse.rds"]]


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
    write_rds(data / "s5.RDS")
    put(data / "s6.7z", "something")
    write_rds(data / "s7_with_metadata.rds")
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
    for name in ("a.rds", "b.tar.gz", "c.tar.gz", "d.h5ad.gz", "results.rds", "spatial.tar.gz"):
        put(tmp_path / name, "something")
    put(tmp_path / "e.rds", "something" * 10_000)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        client.upload_file(str(path), "cells", f"mixed/{path.relative_to(tmp_path)}")
    found = sorted_out("s3://cells/mixed", s3_endpoint=endpoint)
    assert found == [["a.h5ad", "b/matrix.mtx.gz"], ["c.tar.gz", "d.h5ad.gz", "e.rds"]]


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
        write_rds(tmp_path / "f.rds")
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
