"""Servers with no disk cache and a tenth of their data's size in memory, on sources with tall chunks."""

import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse

import cellfeed
from cellfeed import Grouped, RemoteDataset, Sequential, Shuffle, Split, Weighted
from cellfeed_server.store.pinned import Damaged
from cellfeed_server.store.records import Records
from cellfeed_server.store.scratch_rows import ScratchRows
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment, Track
from tests.server.sources.parquet_writers import write_tahoe
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, counts, dense, eventually, flat, make_cells, run, told

pytestmark = pytest.mark.filterwarnings("error:.*times over")
FILE_CELLS, GENES, CHUNK_ROWS, MEMORY = 8_000, 1_000, 100, "1MiB"
ONCE = 1.2  # A chunk that lies between two pages is read for both.


def in_tall_chunks(path, group="X"):
    """Gives the bytes that the matrix takes."""
    with h5py.File(path, "a") as file:
        matrix = file[group]
        chunk = len(matrix["data"]) * CHUNK_ROWS // FILE_CELLS
        for name in ("data", "indices"):
            matrix.create_dataset(name, data=matrix.pop(name)[:], chunks=(chunk,), compression="lzf")
        return sum(matrix[name].id.get_storage_size() for name in ("data", "indices"))


def add_file(path, seed, genes=GENES):
    cells = make_cells(FILE_CELLS, genes, seed, density=0.3)
    cells.write_h5ad(path)
    return cells, in_tall_chunks(path)


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tall")
    parts, sizes = zip(*(add_file(folder / f"part{seed}.h5ad", seed) for seed in range(3)), strict=True)
    cells = anndata.concat(parts)
    return SimpleNamespace(folder=folder, cells=cells, X=cells.X, n=cells.n_obs, stored=sum(sizes), sizes=sizes)


def stream(server, dataset=None, **options):
    return RemoteDataset(server.address, dataset, **{"batch_size": 500, "layout": "scipy", **options})


def exact_rows(batches, matrix):
    return sorted(np.concatenate(assert_rows(batches, matrix)))


def exact_epoch(batches, matrix):
    assert exact_rows(batches, matrix) == list(range(matrix.shape[0]))


def source_bytes(server):
    return server.counters()["source_bytes"]


def scratch_files(server):
    """The server's descriptors of nameless files on a disk."""
    found = []
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        try:
            target = os.readlink(link)
        except FileNotFoundError:
            continue
        if target.endswith("(deleted)") and not target.startswith("/memfd:") and int(link.name) > 2:
            found.append(link)
    return found


def disk_taken(server):
    return sum(512 * file.stat().st_blocks for file in scratch_files(server))


def with_mount(kind, folder, *options):
    """A prefix under which a command alone sees a new file system at `folder`."""
    prefix = ("unshare", "--mount", "sh", "-c", f'mount {" ".join(options)} {kind} "$0" && exec "$@"', str(folder))
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    return prefix


@pytest.mark.parametrize("order", [Shuffle(), Shuffle(1), Weighted("kind"), Grouped(["kind", "donor"], 20)], ids=repr)
def test_any_scattered_order_reads_the_source_once_and_gives_the_same_batches(tall, order):
    with Server(tall.folder) as roomy:
        expected = flat(stream(roomy, order=order))
        assert roomy.counters()["scratch_bytes"] == 0 and not scratch_files(roomy)
    with Server(tall.folder, memory=MEMORY) as server:
        cells = stream(server, order=order)
        assert np.concatenate(assert_rows(cells, tall.X)).tolist() == expected
        first = server.counters()
        assert first["source_bytes"] < ONCE * tall.stored
        assert disk_taken(server) == pytest.approx(first["scratch_bytes"], rel=0.05)
        assert_rows(cells, tall.X)
        assert source_bytes(server) - first["source_bytes"] < 0.1 * tall.stored
        assert first["disk_cache_faults"] == 0


@pytest.mark.parametrize("kind", ["soma", "zarr2", "h5ad-dense-chunked", "parquet"])
def test_other_formats_are_read_once(tall, tmp_path, kind):
    cells = tall.cells[:FILE_CELLS].copy()
    if kind == "parquet":
        source = {"path": write_tahoe(tmp_path, [cells], group=500)}
    else:
        source = write(kind, cells, tmp_path / {"soma": "a", "zarr2": "a.zarr"}.get(kind, "a.h5ad"))
    datasets = {"d": {"sources": [source]}}
    with Server(datasets=datasets) as roomy:
        exact_epoch(stream(roomy, order=Shuffle(1)), cells.X)
        one_pass = source_bytes(roomy)
    with Server(datasets=datasets, memory=MEMORY) as server:
        exact_epoch(stream(server, order=Shuffle(1)), cells.X)
        assert source_bytes(server) < ONCE * one_pass and server.counters()["scratch_bytes"]


def test_what_reads_the_source_about_once_writes_nothing(tall, large):
    with Server(
        datasets={"tall": {"paths": [tall.folder]}, "plain": {"paths": [large.folder]}}, memory="4MiB"
    ) as server:
        for order in (Sequential(), Shuffle("auto", 2_000)):
            exact_epoch(stream(server, "tall", order=order), tall.X)
        assert_rows(stream(server, "tall", order=Sequential(), where="donor == 'D1'"), tall.X)
        assert_rows([stream(server, "tall", order=Shuffle(1)).batch_at(0, 3)], tall.X)
        exact_epoch(stream(server, "plain"), large.X)
        cellfeed.connect(server.address).gene_stats("tall")
        run("warm", server.address, "tall")
        assert server.counters()["scratch_bytes"] == 0 and not scratch_files(server)


def test_a_selection_that_fits_in_memory_writes_nothing(tall):
    with Server(tall.folder, memory="8MiB") as server:
        assert exact_rows(stream(server, order=Shuffle(1), sources=["part1.h5ad"]), tall.X) == list(
            range(8_000, 16_000)
        )
        assert server.counters()["scratch_bytes"] == 0


def test_splits_and_lists_of_sources_share_what_is_kept(tall):
    parts = {"train": 0.8, "val": 0.2}
    with Server(tall.folder, memory=MEMORY) as server:
        assert exact_rows(stream(server, sources=["part1.h5ad"]), tall.X) == list(range(8_000, 16_000))
        assert source_bytes(server) < ONCE * tall.sizes[1] + 0.05 * tall.stored
        sides = [exact_rows(stream(server, split=Split(side, parts, "feed_cell")), tall.X) for side in parts]
        assert sorted(sides[0] + sides[1]) == list(range(tall.n))
        assert source_bytes(server) < ONCE * tall.stored


def test_jobs_and_ranks_at_once_read_the_source_once(tall):
    with Server(tall.folder, memory="2MiB") as server, ThreadPoolExecutor(8) as pool:
        ranks = [stream(server, seed=n // 2, rank=n % 2, world_size=2, order=Shuffle(8)) for n in range(8)]
        seen = list(pool.map(lambda cells: exact_rows(cells, tall.X), ranks))
        for job in range(4):
            assert sorted(seen[2 * job] + seen[2 * job + 1]) == list(range(tall.n))
        assert source_bytes(server) < 1.1 * ONCE * tall.stored


def test_jobs_whose_data_fits_only_one_at_a_time_read_it_about_once(tall):
    datasets = {name: {"paths": [tall.folder / f"part{n}.h5ad"]} for n, name in enumerate("abc")}
    with Server(datasets=datasets, memory="5MiB") as server:
        jobs = [iter(stream(server, name, order=Shuffle(1), repeat=True)) for name in "abc"]
        for _ in range(3 * FILE_CELLS // 500):
            for n, batches in enumerate(jobs):
                assert_rows([next(batches)], tall.X[n * FILE_CELLS : (n + 1) * FILE_CELLS])
        assert source_bytes(server) < 2 * tall.stored


def test_gene_subsets_and_modalities_are_kept(tall, tmp_path):
    mudata = pytest.importorskip("mudata")
    rna = tall.cells[:FILE_CELLS].copy()
    proteins = anndata.AnnData(counts(FILE_CELLS, 200, 7, 0.9), obs=rna.obs[[]])
    mudata.MuData({"rna": rna, "prot": proteins}).write_h5mu(tmp_path / "a.h5mu")
    stored = sum(in_tall_chunks(tmp_path / "a.h5mu", f"mod/{name}/X") for name in ("rna", "prot"))
    with Server(tmp_path / "a.h5mu", memory=MEMORY) as server:
        batches = list(stream(server, order=Shuffle(1), genes=list(rna.var_names[::2]), modalities=["prot"]))
        exact_epoch(batches, rna.X[:, ::2])
        for batch in batches:
            np.testing.assert_array_equal(dense(batch["modalities"]["prot"]), dense(proteins.X[batch["index"]]))
        assert source_bytes(server) < ONCE * stored


@pytest.mark.parametrize("new_genes", [False, True])
def test_growth_reads_only_the_new_source(tall, tmp_path, new_genes):
    shutil.copytree(tall.folder, tmp_path, dirs_exist_ok=True)
    with Server(tmp_path, memory=MEMORY) as server:
        exact_epoch(stream(server, order=Shuffle(1)), tall.X)
        running = iter(stream(server, seed=1))
        begun = list(islice(running, 3))
        names = [*tall.cells.var_names[new_genes:], *["a0"] * new_genes]
        added, size = add_file(tmp_path / "part3.h5ad", 3, names)
        server.reload()
        before = source_bytes(server)
        exact_epoch([*begun, *running], tall.X)
        grown = stream(server, order=Shuffle(1), allow=["unmeasured_genes"])
        exact_epoch(grown, anndata.concat([tall.cells, added], join="outer")[:, grown.genes].X)
        assert source_bytes(server) - before < ONCE * size + 0.1 * tall.stored


def test_the_rows_of_a_changed_or_removed_source_are_given_back(tall, tmp_path):
    shutil.copytree(tall.folder, tmp_path, dirs_exist_ok=True)
    with Server(tmp_path, memory=MEMORY) as server:
        exact_epoch(stream(server, order=Shuffle(1)), tall.X)
        taken = disk_taken(server)
        (tmp_path / "part2.h5ad").unlink()
        changed, _ = add_file(tmp_path / "part1.h5ad", 9)
        server.reload()
        eventually(lambda: 0 < server.counters()["scratch_bytes"] < 0.4 * taken and disk_taken(server) < 0.4 * taken)
        exact_epoch(stream(server, order=Shuffle(1)), sparse.vstack([tall.X[:FILE_CELLS], changed.X], "csr"))


def test_scratch_is_private_and_a_kill_leaves_nothing_and_costs_no_row(tall):
    with Server(tall.folder, memory=MEMORY) as server:
        cells = stream(server, order=Shuffle(1))
        batches = iter(cells)
        begun = list(islice(batches, 5))
        state = json.loads(json.dumps(cells.state_dict()))
        (file,) = scratch_files(server)
        assert file.stat().st_nlink == 0 and stat.S_IMODE(file.stat().st_mode) == 0o600
        server.kill()
        server.start()
        rest = list(batches)
        exact_epoch(begun + rest, tall.X)
        resumed = stream(server, order=Shuffle(1))
        resumed.load_state_dict(state)
        assert np.concatenate(assert_rows(resumed, tall.X)).tolist() == flat(rest)
        assert source_bytes(server) < ONCE * tall.stored


def test_damaged_scratch_costs_no_row(tall):
    def flip_bytes(file):
        data = np.memmap(file, np.uint8)
        data[np.random.default_rng(0).integers(0, len(data), 200)] ^= 0x10
        data.flush()

    with Server(tall.folder, memory=MEMORY) as server:
        cells = stream(server, order=Shuffle(1))
        for damage in (flip_bytes, lambda file: os.truncate(file, 1_000_000)):
            batches = iter(cells)
            first = next(batches)
            damage(*scratch_files(server))
            exact_epoch([first, *batches], tall.X)
        assert server.counters()["disk_cache_faults"] > 0


@pytest.mark.parametrize("size", [0, 5_000_000])
def test_where_scratch_cannot_hold_the_rows_the_advice_remains(tall, size):
    with Server(tall.folder, memory="2MiB", scratch_size=size) as server:
        with told(r"times over.*--cache-dir"):
            cells = stream(server, order=Shuffle(8))
        exact_epoch(cells, tall.X)
        assert 0.8 * size <= server.counters()["scratch_bytes"] <= size
        assert source_bytes(server) > 2 * tall.stored


def test_scratch_moves_on_to_data_that_is_in_use(tall):
    datasets = {name: {"paths": [tall.folder / f"part{n}.h5ad"]} for n, name in enumerate("ab")}
    with Server(datasets=datasets, memory=MEMORY, scratch_size=5_000_000) as server:
        for n, name in enumerate("ab"):
            exact_epoch(stream(server, name, order=Shuffle(1)), tall.X[n * FILE_CELLS : (n + 1) * FILE_CELLS])
            eventually(lambda: server.counters()["streams"] == 0)
        assert source_bytes(server) < ONCE * sum(tall.sizes[:2])
        assert disk_taken(server) <= 5_000_000


def test_a_file_system_in_memory_gets_no_rows(tall, tmp_path):
    prefix = with_mount("tmpfs", tmp_path, "-t tmpfs")
    with Server(
        tall.folder, memory="4MiB", scratch_size="1GiB", env={"TMPDIR": str(tmp_path)}, prefix=prefix
    ) as server:
        with told(r"times over.*--cache-dir"):
            cells = stream(server, order=Shuffle(8))
        exact_epoch(cells, tall.X)
        assert not scratch_files(server)


def test_with_no_tmpdir_and_tmp_in_memory_scratch_goes_to_var_tmp():
    with_mount("tmpfs", "/tmp", "-t tmpfs")
    # The mount comes after the import, since it may hide the checkout.
    program = (
        "import os; from cellfeed_server.sources.matrices import scratch; "
        "assert not os.system('mount -t tmpfs tmpfs /tmp'); print(scratch.folder(), scratch.free_disk() > 0)"
    )
    env = {name: value for name, value in os.environ.items() if name not in ("TMPDIR", "TEMP", "TMP")}
    result = subprocess.run(
        ["unshare", "--mount", sys.executable, "-c", program], env=env, capture_output=True, text=True
    )
    assert result.stdout.split() == ["/var/tmp", "True"], result.stderr


def small_disk(tmp_path):
    """A folder, and a prefix under which it is a disk of 12 MiB."""
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()
    image.write_bytes(bytes(12 << 20))
    if not shutil.which("mkfs.ext2") or subprocess.run(["mkfs.ext2", "-q", "-m0", image]).returncode:
        pytest.skip("making a small file system needs mkfs.ext2")
    return folder, with_mount(image, folder, "-o loop")


ROWS_THEN_A_COPY = """
import numpy as np
from cellfeed_server.sources.matrices.scratch import Scratch
from cellfeed_server.store.records import Records
from cellfeed_server.store.scratch_rows import ScratchRows
from cellfeed_server.store.track import Segment, Track

level, track, rows = ScratchRows(), Track([Segment(4_096, None, "a-0-0", 1_024)]), np.arange(4_096)
level.write(track, 0, rows, Records(np.arange(4_097) * 1_024, np.ones(4 << 20, np.uint8)))
assert level.read(track, rows) is not None
copy = Scratch(9 << 20)
copy.write(np.full(9 << 20, 2, np.uint8), 0)
assert (copy.read(np.dtype(np.uint8), np.array([0]), np.array([9 << 20])) == 2).all()
assert level.read(track, rows) is None and level.used == 0
"""


def test_rows_give_way_to_a_copy_that_a_source_needs(tmp_path):
    folder, prefix = small_disk(tmp_path)
    command = [*prefix, sys.executable, "-c", ROWS_THEN_A_COPY]
    result = subprocess.run(command, env={**os.environ, "TMPDIR": str(folder)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_rows_take_at_most_half_of_a_small_disk(tall, tmp_path):
    folder, prefix = small_disk(tmp_path)
    with Server(tall.folder, memory="2MiB", env={"TMPDIR": str(folder)}, prefix=prefix) as server:
        with told(r"times over"):
            cells = stream(server, order=Shuffle(8))
        exact_epoch(cells, tall.X)
        assert 4 << 20 < disk_taken(server) <= 6 << 20


@pytest.mark.parametrize("room", [1, 3_000_000])
def test_a_disk_that_takes_no_more_costs_no_row(tall, room):
    with Server(tall.folder, memory="2MiB", log_level="error") as server:
        cells = stream(server, order=Shuffle(8))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, room))
        exact_epoch(cells, tall.X)
        counters = server.counters()
        assert counters["disk_cache_faults"] > 0 and counters["errors"] == 0
        with told(r"times over"):
            stream(server, order=Shuffle(8), seed=1)


def test_rows_that_are_removed_while_they_are_pinned_are_never_taken_for_others():
    def track(name, byte):
        def read(rows):
            return Records(np.arange(len(rows) + 1) * 1_024, np.full(len(rows) * 1_024, byte, np.uint8))

        return Track([Segment(4_096, read, f"{name}-0-0", 1_024, 1_024)])

    rows, never = np.arange(4_096), threading.Event()
    with closing(Store(1 << 20, ScratchRows())) as store:
        first = store.pin(track("a", 1), rows, never, is_reread=True)
        store.scratch.keep_only([])
        second = store.pin(track("b", 2), rows, never, is_reread=True)
        assert (second.gather(rows).data == 2).all()
        with pytest.raises(Damaged):
            first.gather(rows)


def test_scratch_size_is_refused_beside_a_disk_cache(tall, tmp_path):
    result = run("serve", tall.folder, "--cache-dir", tmp_path, "--scratch-size", "1GiB")
    assert result.returncode and "limit the disk cache with --cache-size" in result.stderr
