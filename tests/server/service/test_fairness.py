"""A slow, dead, paused or greedy job costs the others nothing."""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from scipy import sparse

import cellfeed
from cellfeed import RemoteDataset, Shuffle
from cellfeed_proto import limits
from cellfeed_server import owners
from cellfeed_server.owners import Cancelled, Lane
from cellfeed_server.plan.shuffle import BucketedPlan, ShufflePlan
from cellfeed_server.store.disk import Disk, learnt_name
from tests.damage import write_long_market
from tests.server.service.test_streams import SMALL_BUFFERS, next_rows, open_stream
from tests.server.sources.parquet_writers import write_tahoe
from tests.support import Server, assert_rows, eventually, make_cells, write_files
from tests.web import WebServer


def epoch(server, name, matrix, **options):
    dataset = RemoteDataset(server.address, name, batch_size=256, layout="scipy", **options)
    assert sum(map(len, assert_rows(dataset, matrix))) == dataset.n_cells


@pytest.mark.parametrize("together", [False, True], ids=["apart", "in one dataset"])
def test_jobs_that_wait_on_a_web_server_take_no_thread_from_a_local_one(tmp_path, together):
    remote, local = make_cells(6_000, seed=1), make_cells(2_000, seed=2)
    write_tahoe(tmp_path / "web", [remote], group=50)
    local.write_h5ad(tmp_path / "local.h5ad")
    reading = threading.Event()
    with WebServer(tmp_path) as web:
        url = f"{web.url}/{next(tmp_path.glob('web/data/*')).relative_to(tmp_path)}"
        near = {"path": tmp_path / "local.h5ad"}
        datasets = {"far": {"paths": [url]}, "near": {"sources": [near]}}
        if together:
            datasets = {"near": {"sources": [near, {"path": url}], "allow": ["missing_labels"]}}
        with Server(datasets=datasets) as server, ThreadPoolExecutor(3) as pool:
            name = next(iter(datasets))
            first = 2_000 * together
            jobs = [
                RemoteDataset(server.address, name, batch_size=256, rows=first + rows)
                for rows in np.split(np.arange(6_000), 3)
            ]
            healthy = RemoteDataset(server.address, "near", batch_size=256, layout="scipy", rows=np.arange(2_000))
            passes = [iter(job) for job in (*jobs, healthy)]
            # Checks of a file's version are answered, and reads of its rows are not.
            web.admits = lambda method, query, headers: headers["Range"] == "bytes=0-0" or reading.wait()
            try:
                waiting = [pool.submit(list, one) for one in passes[:3]]
                eventually(lambda: server.counters()["streams"] == 3)
                time.sleep(0.5)
                assert sum(map(len, assert_rows(passes[3], local.X))) == 2_000
                assert not any(job.done() for job in waiting)
            finally:
                reading.set()
            assert [len(job.result()) for job in waiting] == [8] * 3


def scratch_bytes(server, folder):
    links = [f"/proc/{server.process.pid}/fd/{number}" for number in os.listdir(f"/proc/{server.process.pid}/fd")]
    total = 0
    for link in links:
        try:
            total += 512 * os.stat(link).st_blocks if os.readlink(link).startswith(str(folder)) else 0
        except FileNotFoundError:
            continue
    return total


@pytest.fixture(scope="module")
def markets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markets")
    (folder / "slow").mkdir()
    for seed in range(3):
        write_long_market(folder / "slow" / str(seed), seed)
    return folder, write_long_market(folder / "quick", 9, repeats=1)


def test_passes_make_way_for_another_dataset_and_end_with_their_job(markets, tmp_path):
    folder, quick = markets
    datasets = {name: {"paths": [folder / name]} for name in ("slow", "quick")}
    with (
        Server(datasets=datasets, memory="64MiB", env={"TMPDIR": str(tmp_path)}) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        call = open_stream(channel, dataset="slow")
        eventually(lambda: scratch_bytes(server, tmp_path) > 4 << 20)
        epoch(server, "quick", quick)
        assert server.counters()["sent_cells"] == 2_000
        call.cancel()
        eventually(lambda: scratch_bytes(server, tmp_path) < 1 << 20, 5)
        read = server.counters()["source_bytes"]
        time.sleep(1)
        assert server.counters()["source_bytes"] == read


def test_a_pass_that_finds_no_room_frees_what_it_took_while_others_stream(markets, tmp_path):
    folder, _ = markets
    datasets = {name: {"paths": [folder / name]} for name in ("slow", "quick")}
    with Server(datasets=datasets, prefix=["prlimit", f"--fsize={8 << 20}"], env={"TMPDIR": str(tmp_path)}) as server:
        other = iter(RemoteDataset(server.address, "quick", batch_size=100, repeat=True))
        next(other)
        with pytest.raises(cellfeed.Error, match=f"no room in {re.escape(str(tmp_path))}"):
            next(iter(RemoteDataset(server.address, "slow", batch_size=100)))
        eventually(lambda: scratch_bytes(server, tmp_path) < 1 << 20, 2)


def test_scratch_goes_nowhere_but_to_tmpdir(markets, tmp_path):
    missing = tmp_path / "gone"
    with Server(markets[0] / "quick", env={"TMPDIR": str(missing)}) as server:
        with pytest.raises(cellfeed.Error, match=f"no file can be made in {re.escape(str(missing))}.*set TMPDIR"):
            cellfeed.connect(server.address).read()
        missing.mkdir()
        assert (markets[1] != cellfeed.connect(server.address).read().X).nnz == 0


def test_shared_work_goes_on_until_the_last_who_waits_has_gone():
    work, stops, rounds = owners.SharedWork(), [threading.Event(), threading.Event()], []

    def endless():
        rounds.append(1)
        owners.sleep(60)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(owners.owned, stop, Lane(), lambda: work.run(endless)) for stop in stops[:1]]
        eventually(lambda: rounds)
        futures.append(pool.submit(owners.owned, stops[1], Lane(), lambda: work.run(endless)))
        eventually(lambda: len(work._owners) == 2)
        stops[0].set()
        time.sleep(0.4)
        assert rounds == [1] and not any(future.done() for future in futures)
        stops[1].set()
        assert all(isinstance(future.exception(5), Cancelled) for future in futures)


def test_turns_go_to_the_lane_and_the_owner_that_have_least():
    turns, started, release = owners.Turns(2, spare=1), [], threading.Event()
    first, second, third = (threading.Event() for _ in range(3))

    def hold(name):
        with turns.take():
            started.append(name)
            release.wait()

    asks = [(first, "a"), (first, "a"), (first, "a"), (second, "a"), (third, "a"), (third, "b")]
    with ThreadPoolExecutor(6) as pool:
        for number, (stop, dataset) in enumerate(asks):
            pool.submit(owners.owned, stop, Lane(dataset), lambda number=number: hold(number))
            eventually(lambda number=number: len(turns._waiting) + len(turns._running) > number)
        assert eventually(lambda: len(started) == 4) and started == [0, 1, 3, 5]
        release.set()
    assert sorted(started) == list(range(6))


def test_paused_jobs_give_up_their_memory_and_go_on_where_they_were(large, tmp_path):
    active = write_files(tmp_path, [4_000], genes=2_000, density=0.25).X
    datasets = {"large": {"paths": [large.folder]}, "active": {"paths": [tmp_path]}}
    with Server(datasets=datasets, memory="32MiB") as server:
        connection = cellfeed.Connection(server.address, prefetch=1)
        options = {"batch_size": 64, "layout": "scipy", "allow": ["repeated_reads"], "repeat": True}
        paused = [iter(RemoteDataset(connection, "large", seed=seed, **options)) for seed in range(30)]
        for batches in paused:
            assert_rows([next(batches)], large.X)
        time.sleep(1)
        eventually(lambda: settled(server), 90)
        before = server.counters()["source_bytes"]
        for seed in range(3):
            epoch(server, "active", active, seed=seed)
        assert server.counters()["source_bytes"] - before < 1.5 * 8 * active.nnz
        for seed in (0, 29):
            expected = RemoteDataset(connection, "large", seed=seed, **options)
            seen = assert_rows([next(paused[seed]) for _ in range(300)], large.X)
            assert seen[-1] == expected.batch_at(0, 300)["index"].tolist()


def settled(server):
    """Whether nothing has been sent for long enough that every stream counts as paused."""
    sent = server.counters()["sent_bytes"]
    time.sleep(3.5)
    return server.counters()["sent_bytes"] == sent


def test_beside_a_thousand_stalled_streams_a_job_has_frames_of_the_usual_size(large):
    with (
        Server(large.folder, memory="128MiB", log_level="warning") as server,
        grpc.insecure_channel(server.address, SMALL_BUFFERS) as channel,
        ExitStack() as stack,
    ):

        def later_frame():
            call = open_stream(channel)
            stack.callback(call.cancel)
            return max(len(next_rows(call)) for _ in range(120))

        alone = later_frame()
        stalled = [open_stream(channel, start) for start in range(1_000)]
        eventually(lambda: server.counters()["streams"] == 1_001 and settled(server), 90)
        assert later_frame() >= alone / 2
        assert all(next_rows(call) for call in stalled[::50])


def test_a_job_that_comes_later_gets_its_part_of_a_full_cache(large):
    datasets = {"a": {"paths": [large.folder / "part[01].h5ad"]}, "b": {"paths": [large.folder / "part2.h5ad"]}}
    with Server(datasets=datasets, memory="16MiB") as server:
        order = Shuffle(window=1_024)
        first = iter(RemoteDataset(server.address, "a", batch_size=256, order=order, repeat=True))
        second = iter(RemoteDataset(server.address, "b", batch_size=256, order=order, repeat=True, job="second"))
        for _ in range(100):
            next(first)
        for _ in range(400):
            next(first), next(second)
        (job,) = (job for job in cellfeed.connect(server.address).status()["jobs"] if job["name"] == "second")
        assert job["hit_rate"] > 0.3


@pytest.fixture(scope="module")
def droplets(tmp_path_factory):
    """One real cell in 100."""
    real = make_cells(4_000, genes=8_000, density=0.5).X
    cells = make_cells(400_000, genes=8_000, density=0, real=np.arange(400_000) % 100 == 0)
    cells.X = sparse.csr_matrix((real.data, real.indices, real.indptr[(np.arange(400_001) + 99) // 100]), cells.shape)
    path = tmp_path_factory.mktemp("droplets") / "a.h5ad"
    cells.write_h5ad(path)
    return path, cells.X


def test_windows_are_sized_by_the_selected_rows(droplets):
    path, matrix = droplets
    with Server(path, memory="16MiB") as server:
        most = 0
        for batch in RemoteDataset(server.address, batch_size=256, layout="scipy", where="real"):
            assert_rows([batch], matrix)
            counters = server.counters()
            most = max(most, counters["reserved_bytes"] + counters["ram_cache_bytes"])
        assert most < 1.15 * (16 << 20) < matrix.nnz * 1.5


def test_a_read_is_judged_by_the_selected_rows(droplets, monkeypatch):
    path, matrix = droplets
    monkeypatch.setattr(limits, "READ_BYTES", 100 << 20)
    with Server(path) as server:
        client = cellfeed.connect(server.address)
        with pytest.raises(cellfeed.Error, match=r"4,000 cells would take about 12\d\.?\d* MiB"):
            client.read(where="real")
        assert server.counters()["sent_cells"] < 1_000
        assert client.read(where="not real").shape == (396_000, matrix.shape[1])


def test_a_row_of_over_a_mebibyte_is_cached_once(tmp_path):
    cells = make_cells(3_000, genes=400_000, density=1e-5)
    cells.X = sparse.vstack(
        [cells.X[:5], np.random.default_rng(0).random((1, 400_000), np.float32), cells.X[6:]], "csr"
    )
    cells.write_h5ad(tmp_path / "a.h5ad")
    sizes = []
    for _ in range(3):
        with Server(tmp_path / "a.h5ad", cache_dir=tmp_path / "cache") as server:
            epoch(server, None, cells.X)
            sizes.append(
                (sum(file.stat().st_size for file in tmp_path.glob("cache/v1/*")), server.counters()["misses"])
            )
    assert sizes[1] == sizes[2] == (sizes[0][0], 0)


def test_the_disk_cache_counts_whole_blocks(tmp_path):
    disk = Disk(str(tmp_path), 1 << 20)
    for number in range(3_000):
        disk.keep(learnt_name(str(number), "", ""), number)
    taken = int(subprocess.run(["du", "-sB1", disk.folder], capture_output=True, check=True).stdout.split()[0])
    assert 1 << 19 < taken <= 1 << 20


def test_a_window_of_buckets_that_is_read_in_parts_is_sorted_once():
    class CountedShuffle(ShufflePlan):
        def rows(self, epoch, start, stop):
            sorted_rows.append(stop - start)
            return super().rows(epoch, start, stop)

    sorted_rows, values = [], np.random.default_rng(0).random(3_000)
    plan = BucketedPlan(CountedShuffle(3_000, None, 8, 1_000, 0), 1_000, values, 10)
    parts = np.hstack([plan.rows(0, start, start + 30) for start in range(0, 3_000, 30)])
    assert sum(sorted_rows) == 3_000
    np.testing.assert_array_equal(parts, plan.rows(0, 0, 3_000))
    assert not np.array_equal(parts, plan.with_seed(1).rows(0, 0, 3_000))


COMPILES_SLOWLY = """
import sys, time
from numba.core import event
from cellfeed._cli import main
from cellfeed_server.service import framing

def slowly(function, seconds):
    waits = [seconds]
    def call(*arguments):
        if waits:
            with event.trigger_event("numba:compile", data={"dispatcher": None}):
                time.sleep(waits.pop())
        return function(*arguments)
    return call

framing.cut = slowly(framing.cut, 8)
sys.argv[1:] = sys.argv[sys.argv.index("serve") :]
main()
"""


def test_a_job_waits_while_the_server_compiles(atlas):
    with Server(atlas.folder, prefix=[sys.executable, "-c", COMPILES_SLOWLY]) as server:
        dataset = RemoteDataset(cellfeed.Connection(server.address, retry_for=2), batch_size=256, layout="scipy")
        assert sum(map(len, assert_rows(dataset, atlas.cells.X))) == atlas.n
        assert dataset.stats()["reconnects"] == 0
