import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest

import cellfeed
from cellfeed import RemoteDataset, Shuffle
from tests.support import Server, assert_rows, eventually, make_cells, run, whole, write_files

SMALL_WINDOWS = Shuffle(64, 1024)
# Beyond its budget, a server of 25 streams may grow by this much: for read buffers, plans, threads and gRPC's buffers.
BUDGET, ALLOWANCE = 64 << 20, 64 << 20
COPIES = 10  # Of the large files, so that a server that kept what it read would be far past both.


def stream(server, dataset=None, **options):
    return RemoteDataset(
        server.address, dataset, **{"batch_size": 512, "layout": "scipy", "order": SMALL_WINDOWS, **options}
    )


def exact_epoch(cells, large):
    assert sorted(np.concatenate(assert_rows(cells, large.X))) == list(range(large.n))


def cache_files(folder):
    return sorted((path for path in folder.rglob("*-*-*") if path.stat().st_size > 10_000), key=os.path.getsize)


@pytest.mark.parametrize("level", ["RAM", "disk"])
def test_eight_trainers_read_each_source_byte_once(large, tmp_path, level):
    options = {"memory": int(1.6 * large.packed)} if level == "RAM" else {"memory": "8MiB", "cache_dir": tmp_path}
    with Server(large.folder, **options) as server, ThreadPoolExecutor(8) as pool:
        trainers = [stream(server, seed=seed, order=Shuffle()) for seed in range(8)]
        list(pool.map(lambda cells: exact_epoch(cells, large), trainers))
        assert server.counters()["source_bytes"] == pytest.approx(large.stored, rel=0.01)


def test_four_ranks_with_memory_for_only_their_windows_read_once(large):
    order = Shuffle(64, 4096)
    with (
        Server(large.folder, memory=int(3.3 * large.packed * order.window / large.n)) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        ranks = [stream(server, order=order, batch_size=128, rank=rank, world_size=4) for rank in range(4)]
        seen = [rows for batches in pool.map(lambda cells: assert_rows(cells, large.X), ranks) for rows in batches]
        assert sorted(np.concatenate(seen)) == list(range(large.n))
        assert server.counters()["source_bytes"] == pytest.approx(large.stored, rel=0.05)


def crowd(server, dataset, check):
    """One stream fills the cache, and then 24 more come. `check` is given each stream's batches, a few at a time."""
    # Each window of a uniform shuffle touches every page, so this stream keeps the whole cache in use.
    first = iter(stream(server, dataset, order=Shuffle(1), repeat=True))
    check(islice(first, 20))
    ranks = [iter(stream(server, dataset, seed=n // 4, rank=n % 4, world_size=4, repeat=True)) for n in range(24)]

    def within_budget():
        with ThreadPoolExecutor(24) as pool:
            list(pool.map(lambda batches: check(islice(batches, 2)), [first, *ranks]))
        now = server.counters()
        return now["streams"] == 25 and now["ram_cache_bytes"] + now["reserved_bytes"] <= now["memory_limit_bytes"]

    eventually(within_budget)


def resident(server, measure):
    """In bytes, as the system counts them: `VmRSS` now, or `VmHWM` at the peak."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{measure}:\s*(\d+) kB", status)[1]) << 10


@pytest.mark.filterwarnings("ignore:.*(same cells|times over)")
@pytest.mark.parametrize("disk", [False, True])
def test_late_streams_get_room_from_pages_that_are_in_use(large, atlas, tmp_path, disk):
    options = {"cache_dir": tmp_path / "cache"} if disk else {}
    # This also leaves every kernel compiled, so that the compiler's memory is not measured below.
    with Server(large.folder, memory=large.packed // 3, **options) as server:
        crowd(server, None, lambda batches: assert_rows(batches, large.X))

    def check(batches):
        assert_rows(({**batch, "index": batch["index"] % large.n} for batch in batches), large.X)

    (tmp_path / "copies").mkdir()
    for copy, path in product(range(COPIES), large.folder.iterdir()):
        (tmp_path / "copies" / f"{copy}-{path.name}").hardlink_to(path)
    datasets = {"copies": {"paths": [tmp_path / "copies"], "allow": ["same_cells"]}, "small": {"paths": [atlas.folder]}}
    assert COPIES * large.packed > 2 * (BUDGET + ALLOWANCE)
    # A new interpreter, since a forked one is charged for its libraries' pages again as it touches them.
    with Server(datasets=datasets, memory=BUDGET, threads=3, env={}, **options) as server:
        list(stream(server, "small"))
        idle = resident(server, "VmRSS")
        crowd(server, "copies", check)
        assert BUDGET / 2 < resident(server, "VmHWM") - idle <= BUDGET + ALLOWANCE


def test_ranks_that_drift_apart_stay_correct(large):
    with Server(large.folder, memory="6MiB") as server:
        stalled, running = (iter(stream(server, rank=rank, world_size=2)) for rank in range(2))
        exact_epoch([next(stalled), *running, *stalled], large)


@pytest.mark.parametrize("block_size", [8, 64])
def test_the_predicted_read_factor_is_near_the_measured_one(tmp_path, block_size):
    import h5py

    write_files(tmp_path, [12_000], genes=1_000, density=0.3)
    with h5py.File(tmp_path / "part0.h5ad", "a") as file:
        for name in ("data", "indices"):
            file["X"].create_dataset(name, data=file["X"].pop(name)[:], chunks=(90_000,), compression="lzf")
        stored = sum(file["X"][name].id.get_storage_size() for name in ("data", "indices"))
    with Server(tmp_path, memory="2MiB", scratch_size=0) as server:
        with pytest.warns(UserWarning, match=r"times over.*--cache-dir") as caught:
            cells = stream(server, order=Shuffle(block_size, 1024))
        list(cells)
        assert cells.stats()["limit"] == "storage"
        predicted = float(str(caught[0].message).split("about ")[1].split()[0])
        assert predicted == pytest.approx(server.counters()["source_bytes"] / stored, rel=0.25)


@pytest.mark.parametrize("level", ["RAM", "disk"])
def test_half_a_cache_gives_nearly_half_the_hits(large, tmp_path, level):
    half = large.packed // 2
    # The budget covers two windows and a stream's frames as well as the cache.
    beside = 3 * large.packed * SMALL_WINDOWS.window // large.n + half // 6
    options = (
        {"memory": half + beside} if level == "RAM" else {"memory": "4MiB", "cache_dir": tmp_path, "cache_size": half}
    )
    with Server(large.folder, **options) as server:
        cells = stream(server)
        exact_epoch(cells, large)
        for _ in range(2):
            before = server.counters()
            exact_epoch(cells, large)
            after = server.counters()
            assert 1 - (after["misses"] - before["misses"]) / large.n >= 0.45
        assert after["ram_cache_bytes"] + after["reserved_bytes"] <= after["memory_limit_bytes"]
    assert sum(map(os.path.getsize, tmp_path.rglob("*-*-*"))) <= half


def test_the_cache_moves_on_to_data_that_is_in_use(large):
    with Server(datasets={name: {"paths": [large.folder]} for name in "ab"}, memory=int(1.3 * large.packed)) as server:
        for name in "abb":
            before = server.counters()["misses"]
            exact_epoch(stream(server, name), large)
        assert server.counters()["misses"] - before < 0.05 * large.n


def test_a_warm_disk_cache_survives_a_restart_and_is_shared(large, tmp_path):
    with Server(large.folder, memory="8MiB", cache_dir=tmp_path) as server:
        assert json.loads(run("warm", server.address, "--json").stdout)[0]["cached_cells"] == large.n
        server.kill()
        server.start()
        with Server(large.folder, cache_dir=tmp_path) as neighbour:
            for one in (server, neighbour):
                exact_epoch(stream(one, order=Shuffle(1)), large)
                assert one.counters()["source_bytes"] == one.counters()["misses"] == 0


def test_a_changed_source_drops_its_stale_files(tmp_path):
    with Server(datasets={"d": {"paths": [write_one(tmp_path, 0)]}}, cache_dir=tmp_path / "cache") as server:
        whole(server.address)
        (old,) = cache_files(tmp_path / "cache")
        write_one(tmp_path, 1)
        server.reload()
        assert not old.exists()
        assert_rows([whole(server.address)[1]], make_cells(2_000, seed=1).X)


def write_one(folder, seed):
    make_cells(2_000, seed=seed).write_h5ad(folder / "a.h5ad")
    return folder / "a.h5ad"


def test_a_damaged_cache_costs_no_row(large, tmp_path):
    random = np.random.default_rng(0)

    def flip_bytes(files):
        for path in files:
            data = np.memmap(path, np.uint8)
            data[[*random.integers(0, 160_000, 20), *random.integers(0, len(data), 20)]] ^= 0x10
            data.flush()

    def swap(files):
        for one, other in ((files[0], tmp_path / "x"), (files[1], files[0]), (tmp_path / "x", files[1])):
            one.rename(other)

    damages = [
        flip_bytes,
        swap,
        lambda files: os.truncate(files[0], 1_000_000),
        lambda _: shutil.rmtree(tmp_path / "v1", ignore_errors=True),
    ]
    with Server(large.folder, memory="8MiB", cache_dir=tmp_path) as server:
        cells = stream(server, order=Shuffle(64, 8192))
        exact_epoch(cells, large)
        for damage in damages:
            batches = iter(cells)
            first = next(batches)
            damage(cache_files(tmp_path))
            exact_epoch([first, *batches], large)
        assert server.counters()["disk_cache_faults"] > 0
        exact_epoch(cells, large)
        before = server.counters()["source_bytes"]
        exact_epoch(cells, large)
        assert server.counters()["source_bytes"] == before


def test_a_kill_during_cache_writes_costs_no_row(large, tmp_path):
    with Server(large.folder, memory="8MiB", cache_dir=tmp_path) as server, ThreadPoolExecutor(1) as pool:
        epoch, size = pool.submit(exact_epoch, stream(server), large), 0
        for _ in range(3):
            while not epoch.done() and (now := sum(map(os.path.getsize, cache_files(tmp_path)))) <= size + 500_000:
                pass
            server.process.send_signal(signal.SIGKILL)
            size = now
            server.kill()
            server.start()
        epoch.result()
        exact_epoch(stream(server, seed=1), large)


@pytest.mark.parametrize("fault", ["file size limit", "not a folder", "full", "read-only"])
def test_a_cache_that_cannot_be_written_costs_no_row(large, tmp_path, fault):
    folder, prefix = tmp_path / "cache", ()
    if fault == "not a folder":
        folder.write_text("")
    elif fault == "file size limit":
        prefix = ("prlimit", "--fsize=3000000")
    else:
        folder.mkdir()
        mount = f'mount -t tmpfs -o {"size=5m" if fault == "full" else "ro"} tmpfs "$0" && exec "$@"'
        prefix = ("unshare", "--mount", "sh", "-c", mount, str(folder))
        if subprocess.run([*prefix, "true"], capture_output=True).returncode:
            pytest.skip("mounting a small file system needs root")
    with Server(large.folder, memory="8MiB", cache_dir=folder, cache_size="1GiB", prefix=prefix) as server:
        for _ in range(2):
            exact_epoch(stream(server), large)
        assert "the disk cache cannot be written" in server.log
        eventually(lambda: server.counters()["reserved_bytes"] == 0)


def test_a_stream_that_can_never_fit_is_refused_with_the_remedy(tmp_path):
    cells = make_cells(4)
    cells.obsm["image"] = np.ones((4, 1 << 16))
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path, memory="1MiB") as server:
        with pytest.raises(cellfeed.Error, match="raise --memory"):
            whole(server.address, obsm=["image"])
        assert_rows([whole(server.address)[1]], cells.X)
