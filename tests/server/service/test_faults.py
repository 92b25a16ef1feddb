"""Each fault ends in the exact stream or in a clear error."""

import json
import re
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress
from itertools import islice
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import cellfeed
from cellfeed import Connection, RemoteDataset, Shuffle
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.service.metrics import COUNTERS, GAUGES
from tests import forks
from tests.network import Proxy
from tests.support import Server, assert_rows, eventually, indices, run, toml, write_files


def stream(address, dataset=None, retry_for=60, **options):
    options = {"batch_size": 512, "layout": "scipy", "order": Shuffle(64, 4096), **options}
    return RemoteDataset(Connection(address, retry_for=retry_for), dataset, **options)


@pytest.fixture(scope="module")
def undisturbed(large):
    """The first 300 batches of an endless stream: nearly four epochs."""
    with Server(large.folder) as server:
        return indices(islice(stream(server.address, repeat=True), 300))


def test_a_killed_server_is_resumed_where_it_was(large, undisturbed):
    with Server(large.folder) as server:
        cells = stream(server.address, repeat=True)
        batches = iter(cells)
        head = assert_rows(islice(batches, 3), large.X)
        server.kill()
        server.start()
        assert head + assert_rows(islice(batches, 297), large.X) == undisturbed
        assert cells.stats()["reconnects"] > 0


def test_a_server_that_comes_back_with_other_data_is_refused(large, atlas):
    with Server(large.folder, name="d") as server:
        batches = iter(stream(server.address, repeat=True))
        next(batches)
        server.kill()
        server.paths = [atlas.folder]
        server.start()
        with pytest.raises(cellfeed.Error, match=r"dataset 'd': .* changed since"):
            assert_rows(batches, large.X)


def test_a_frozen_server_is_an_error_or_a_pause(large, undisturbed):
    with Server(large.folder) as server:
        cells = stream(server.address, retry_for=1, repeat=True)
        batches = iter(cells)
        seen = indices([next(batches)])
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(cellfeed.Error, match=f"no answer from {server.address}"):
            for batch in batches:
                seen += assert_rows([batch], large.X)
        server.process.send_signal(signal.SIGCONT)
        cells.load_state_dict(cells.state_dict())
        assert seen + assert_rows(islice(cells, 300 - len(seen)), large.X) == undisturbed


def test_connections_cut_in_mid_frame(large, undisturbed):
    with Server(large.folder) as server, Proxy(server.address, cut_after=5_123_457) as proxy:
        assert assert_rows(islice(stream(proxy.address, repeat=True), 100), large.X) == undisturbed[:100]
        assert proxy.cuts >= 5


TRAINER = """
import sys, itertools, cellfeed
order = cellfeed.Shuffle(64, 4096)
batches = iter(cellfeed.RemoteDataset(sys.argv[1], batch_size=512, layout="scipy", order=order, repeat=True))
print(next(batches)["index"].tolist(), flush=True)
input()
print([batch["index"].tolist() for batch in itertools.islice(batches, 299)])
"""


def test_a_frozen_trainer_holds_up_nobody_and_a_dead_one_is_forgotten(large, undisturbed):
    with Server(large.folder, memory="12MiB") as server:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        frozen, doomed = (forks.python(forks.CLIENT, TRAINER, server.address, **pipes) for _ in range(2))
        with frozen, doomed:
            head = [json.loads(frozen.stdout.readline())]
            doomed.stdout.readline()
            frozen.send_signal(signal.SIGSTOP)
            try:
                assert assert_rows(islice(stream(server.address, repeat=True), 80), large.X) == undisturbed[:80]
            finally:
                doomed.kill()
                frozen.send_signal(signal.SIGCONT)
            assert head + json.loads(frozen.communicate("\n")[0]) == undisturbed
        eventually(lambda: (counters := server.counters())["streams"] == counters["reserved_bytes"] == 0)


@pytest.mark.slow
def test_a_thousand_abandoned_streams_leave_nothing_behind(large):
    def abandon(address, seeds):
        for seed in seeds:
            order = pb.Order(shuffle=pb.Order.Shuffle(block_size=64, window=1024))
            run = pb.StreamRequest.Run(start=0, size=512, stride=1024, count=10**6)
            trainer = pb.StreamRequest.Trainer(world_size=2 - seed % 2, instance=seed)
            request = pb.StreamRequest(query=pb.Query(layer="X", order=order, seed=seed), runs=[run], trainer=trainer)
            with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
                call = channel.unary_stream("/cellfeed.v1.Feed/Stream")(request.SerializeToString())
                list(islice(call, seed % 3))
                call.cancel()

    with Server(large.folder, memory="24MiB", log_level="warning") as server:
        process, client = psutil.Process(server.process.pid), cellfeed.connect(server.address)

        def at_rest():
            eventually(lambda: not (status := client.status())["jobs"] and not status["counters"]["reserved_bytes"])
            python_threads = []
            for thread in process.threads():
                with suppress(OSError):  # It has just ended.
                    python_threads += re.findall("^python", Path(f"/proc/{thread.id}/comm").read_text())
            return np.array([len(python_threads), process.num_threads(), process.num_fds(), process.memory_info().rss])

        abandon(server.address, range(100))
        before = at_rest()
        abandon(server.address, range(100, 1100))
        # gRPC sizes its own pool, the status call holds a socket, and the cache may be fuller.
        eventually(lambda: (at_rest() - before <= [0, 2, 1, 24 << 20]).all())


def test_sighup_reloads_without_breaking_unchanged_streams(large, undisturbed, tmp_path):
    write_files(tmp_path, [5])
    datasets = {"kept": {"paths": [large.folder]}, "gone": {"paths": [large.folder]}}
    with Server(datasets=datasets) as server:
        cells = stream(server.address, "kept", repeat=True)
        kept, gone = iter(cells), iter(stream(server.address, "gone", repeat=True))
        head, _ = indices([next(kept)]), next(gone)
        server.config.write_text(
            toml({"kept": datasets["kept"], "new": {"paths": [tmp_path]}, "bad": {"paths": ["absent"]}})
        )
        server.reload()
        assert [entry["name"] for entry in cellfeed.connect(server.address).datasets()] == ["kept", "new"]
        assert head + indices(islice(kept, 299)) == undisturbed
        assert cells.stats()["reconnects"] == 0
        with pytest.raises(cellfeed.Error, match="no dataset 'gone'"):
            assert_rows(gone, large.X)
        server.config.write_text("not toml")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reload failed" in server.log)
        assert len(list(stream(server.address, "new"))) == 1


def test_sigterm_reports_not_serving_and_drains(large):
    with Server(large.folder, drain=100, memory="16MiB") as server, grpc.insecure_channel(server.address) as channel:
        batches = iter(stream(server.address, order=cellfeed.Weighted(cells=400_000), rows=range(4000), retry_for=0))
        seen = len(next(batches)["index"])
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 2)
        with pytest.raises(cellfeed.Error, match="shutting down"):
            stream(server.address, retry_for=0)
        assert seen + sum(len(batch["index"]) for batch in batches) == 400_000
        assert server.process.wait(20) == 0


def test_status_metrics_and_stats_say_where_the_limit_is(large):
    with Server(large.folder, metrics="0", name='odd "name"') as server, Proxy(server.address, rate=3e6) as slow:
        client = cellfeed.connect(server.address)
        list(stream(server.address))
        for address, pause, limit in ((server.address, 0.1, "trainer"), (slow.address, 0, "network")):
            cells = stream(address, repeat=True, seed=len(limit) + int(pause * 10))
            for step, _ in enumerate(islice(cells, 400)):
                time.sleep(pause)
                jobs = [job for job in client.status()["jobs"] if job["streams"]]
                if step > 12 and [job["limit"] for job in jobs] == [cells.stats()["limit"]] == [limit]:
                    assert jobs[0]["hit_rate"] == 1 and jobs[0]["epoch"] + jobs[0]["position"] > 0
                    break
            else:
                pytest.fail(f"the limit never showed as {limit}")
        assert "cells/s" in run("status", server.address).stdout
        found = json.loads(run("bench", slow.address, "--seconds", "1.5", "--json").stdout)
        assert found["limit"] == "network" and "zstd" in found["advice"]
        page = urllib.request.urlopen(f"http://{server.metrics}/metrics").read().decode()
    assert all(f"cellfeed_{name}" in page for name in COUNTERS | GAUGES)
    assert 'cellfeed_misses_total{dataset="odd \\"name\\""} ' in page
