"""Files that are rewritten in place, and files that are only touched."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import h5py
import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.sources.formats import zarr as zarr_stores
from cellfeed_server.sources.storage.files import ZipFolder
from tests.server.sources.opened import matrix, opened
from tests.support import Server, assert_rows, flat, make_cells, whole, write_files

KINDS = ("a.h5ad", "b.zarr", "c.zarr.zip")
UNSAMPLED = 1_234


def files_of(path):
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def write(cells, path):
    """Uncompressed, so that other counts take the same room."""
    import anndata
    import zarr

    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".h5ad":
        cells.write_h5ad(path)
    elif path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w", zarr_format=2)
        anndata.io.write_elem(group, "/", cells)
        chunk = max(100, cells.X.nnz // 400)  # Of so many files, only some are sampled.
        group["X"].create_array("data", data=cells.X.data, chunks=(chunk,), compressors=None, overwrite=True)
    else:
        write(cells, folder := path.with_suffix(""))
        with zipfile.ZipFile(path, "w") as archive:
            for file in files_of(folder):
                archive.write(file, file.relative_to(folder))


def overwrite(source, target):
    for new, old in zip(files_of(source), files_of(target), strict=True):
        before = old.stat()
        assert new.stat().st_size == before.st_size
        old.write_bytes(new.read_bytes())
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


def renumber(path):
    for file in files_of(path):
        os.replace(shutil.copy2(file, f"{file}.copy"), file)


def edit_unseen(path, cells, row):
    """Changes one cell's counts and score, in the file and in `cells`. The size and modification time stay."""
    before, entries = path.stat(), slice(*cells.X.indptr[row : row + 2])
    cells.X.data[entries] += 1
    cells.obs.loc[cells.obs_names[row], "score"] += 1
    with h5py.File(path, "r+") as file:
        file["X/data"][entries] = cells.X.data[entries]
        file["obs/score"][row] = cells.obs["score"].iloc[row]
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def large_cells():
    """The samples of their file miss the row `UNSAMPLED`."""
    return make_cells(6_000, genes=2_000, density=0.1)


def test_touched_files_are_read_afresh_and_rewritten_ones_never_give_old_rows(tmp_path):
    old, new = make_cells(200), make_cells(200)
    new.X.data[new.X.indptr[13]] += 1  # In no row that the fingerprint samples.
    for name in KINDS:
        write(old, tmp_path / "served" / name)
        write(new, tmp_path / "new" / name)
    shutil.copytree(tmp_path / "served", tmp_path / "old")
    datasets = {name[0]: {"paths": [str(tmp_path / "served" / name)]} for name in KINDS}

    def serves(cells):
        for name in datasets:
            assert assert_rows([whole(server.address, name)[1]], cells.X) == [list(range(200))]

    def each(action):
        for name in KINDS:
            action(tmp_path / "served" / name)

    with Server(datasets=datasets, cache_dir=tmp_path / "cache") as server:
        each(lambda path: [file.chmod(0o600) for file in files_of(path)])
        serves(old)
        each(renumber)
        serves(old)
        server.kill()
        server.start()
        serves(old)
        assert server.counters()["source_bytes"] == 0
        server.kill()
        each(renumber)
        server.start()
        serves(old)
        assert server.counters()["disk_hits"] == 0

        each(lambda path: overwrite(tmp_path / "new" / path.name, path))
        for name in datasets:
            with pytest.raises(cellfeed.Error, match="was changed or replaced"):
                whole(server.address, name)
        server.reload()
        serves(new)
        server.kill()
        each(lambda path: overwrite(tmp_path / "old" / path.name, path))
        server.start()
        serves(old)


@pytest.mark.parametrize("name", KINDS)
def test_a_large_source_is_refused_once_a_sampled_row_is_rewritten(tmp_path, name):
    old, new = (make_cells(1_500, genes=1000, density=0.4) for _ in range(2))
    new.X.data[new.X.indptr[213]] += 1  # The fingerprint samples this row, and the samples of bytes may miss it.
    write(old, path := tmp_path / "served" / name)
    write(new, tmp_path / "new" / name)
    shutil.copytree(tmp_path / "served", tmp_path / "old")
    with Server(path) as server:
        renumber(path)
        assert_rows([whole(server.address)[1]], old.X)
        overwrite(tmp_path / "new" / name, path)
        with pytest.raises(cellfeed.Error, match=f"{name}: it was changed or replaced"):
            whole(server.address)
        overwrite(tmp_path / "old" / name, path)
        assert_rows([whole(server.address)[1]], old.X)


def test_a_store_of_too_many_files_to_list_for_each_job_still_gives_no_rewritten_row(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_stores, "_RELIST_UP_TO", 10)
    monkeypatch.setattr(zarr_stores, "trusted_for", lambda took: 3_600)
    cells = make_cells(200)
    write(cells, path := tmp_path / "b.zarr")
    member = opened(path)
    np.testing.assert_array_equal(matrix(member), cells.X.toarray())
    os.utime(path / "X/data/3", ns=(0, 0))
    member.record.check()  # No listing is due.
    with pytest.raises(DataError, match="was changed or replaced"):
        matrix(member)


@pytest.mark.parametrize("others", [0, 20], ids=["alone", "among remembered sources"])
def test_an_edit_that_misses_every_sample_is_served_from_no_cache(tmp_path, others):
    cells = large_cells()
    write(cells, path := tmp_path / "data" / "a.h5ad")
    for number in range(others):
        make_cells(3, genes=2_000, seed=number + 1).write_h5ad(tmp_path / "data" / f"b{number}.h5ad")

    def assert_serves_the_file():
        for chosen in ({"rows": range(len(cells))}, {"sources": ["a.h5ad"]}):
            _, batch = whole(server.address, obs=["score", "feed_total"], **chosen)
            assert assert_rows([batch], cells.X) == [list(range(len(cells)))]
            np.testing.assert_array_equal(batch["obs"]["score"], cells.obs["score"])
            np.testing.assert_array_equal(batch["obs"]["feed_total"], cells.X.sum(1).A1)

    with Server(tmp_path / "data", cache_dir=tmp_path / "cache") as server:
        assert_serves_the_file()
        for then in (lambda: None, server.reload, lambda: (server.kill(), server.start())):
            edit_unseen(path, cells, UNSAMPLED)
            then()
            assert_serves_the_file()


def test_a_job_goes_on_through_a_chmod_and_no_new_file_is_served_for_it(tmp_path):
    cells = write_files(tmp_path, [4_000, 4_000], genes=2_000, density=0.25)
    options = {"batch_size": 100, "layout": "scipy", "order": cellfeed.Shuffle(16, 256)}
    with Server(tmp_path, memory="1MiB") as server:
        expected = flat(cellfeed.RemoteDataset(server.address, **options))
        batches = iter(cellfeed.RemoteDataset(server.address, **options))
        seen = assert_rows(islice(batches, 2), cells.X)
        (tmp_path / "part9.h5ad").write_bytes(b"still being written")
        (tmp_path / "part1.h5ad").chmod(0o600)
        seen += assert_rows(batches, cells.X)
        assert np.concatenate(seen).tolist() == expected
        assert '"dataset reopened"' in server.log
        (tmp_path / "part0.h5ad").chmod(0o600)
        client = cellfeed.connect(server.address)
        assert len(client.describe()["sources"]) == 2
        assert client.obs(columns=["depth"])["depth"].to_pylist() == cells.obs["depth"].tolist()
        assert server.counters()["errors"] == 0


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_threads_read_ranges_of_one_archive_at_once(tmp_path, compression):
    random = np.random.default_rng(0)
    members = {f"m{i}": random.bytes(20_000) for i in range(8)}
    with zipfile.ZipFile(tmp_path / "a.zip", "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    folder = ZipFolder(str(tmp_path / "a.zip"))
    reads = [(f"m{i % 8}", *sorted(random.integers(0, 20_001, 2).tolist())) for i in range(2000)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda read: folder.read(*read)[0], reads))
    assert found == [members[name][start:stop] for name, start, stop in reads]


def test_a_damaged_member_of_an_archive_is_an_error(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("chunk", b"counts")
    path.write_bytes(path.read_bytes().replace(b"counts", b"mounts"))
    with pytest.raises(DataError, match="chunk is damaged"):
        ZipFolder(str(path)).read("chunk", 0, 6)
