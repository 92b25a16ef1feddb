"""Files that are rewritten in place, and files that are only touched."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_proto.keyed import digest
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.members import open_member
from cellfeed_server.sources.storage.folders import ZipFolder
from cellfeed_server.store.disk import Disk, record_name
from tests.support import Server, assert_rows, make_cells, whole

KINDS = ("a.h5ad", "b.zarr", "c.zarr.zip")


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
        group["X"].create_array("data", data=cells.X.data, chunks=(100,), compressors=None, overwrite=True)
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


def test_touched_files_keep_their_cache_and_rewritten_ones_never_give_old_rows(tmp_path):
    old, new = make_cells(200), make_cells(200)
    new.X.data[new.X.indptr[13]] += 1  # In no row that the fingerprint samples.
    for name in KINDS:
        write(old, tmp_path / "served" / name)
        write(new, tmp_path / "new" / name)
        write(old, tmp_path / "old" / name)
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
        each(renumber)
        server.start()
        serves(old)
        assert server.counters()["source_bytes"] == 0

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
def test_a_read_of_a_large_source_fails_once_a_sampled_row_is_rewritten(tmp_path, name):
    old, new = (make_cells(600, genes=1000, density=0.4) for _ in range(2))
    new.X.data[0] += 1
    write(old, path := tmp_path / "served" / name)
    write(new, tmp_path / "new" / name)
    member = open_member(SourceSpec(path=str(path)), name, 8, None, {})

    def read():
        with member.reading():
            return member.views["X"].matrix.read(np.array([300])).data

    renumber(path)
    assert np.array_equal(read(), old.X[300].data)
    overwrite(tmp_path / "new" / name, path)
    with pytest.raises(DataError, match="was changed or replaced"):
        read()


def test_a_cache_with_no_record_keeps_its_names_only_while_its_samples_agree(tmp_path):
    old, new = make_cells(50), make_cells(50)
    new.X.data += 1
    write(old, path := tmp_path / "a.h5ad")
    write(new, tmp_path / "new.h5ad")

    def version_part(runs):
        disk = Disk(str(tmp_path / "cache"), 1 << 20)
        member = open_member(SourceSpec(path=str(path)), "a", runs, disk, {})
        os.unlink(os.path.join(disk.folder, record_name(member.place)))
        return member.cache_file("matrix").split("-")[1]

    status = path.stat()
    named = digest(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}")
    assert version_part(8) == version_part(8) == version_part(2) == named
    overwrite(tmp_path / "new.h5ad", path)
    assert version_part(8) != named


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
