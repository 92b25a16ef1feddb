"""Frames through shared memory: the same batches, a way back to the socket, and nothing left behind."""

import gc
import mmap
import os
import shutil
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import anndata
import grpc
import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from cellfeed import Connection, RemoteDataset
from cellfeed._transport.receiver import RingReader
from cellfeed_proto.channel import client_options, host_identity
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.store.policy import LARGEST_FRAME
from tests import forks
from tests.network import Proxy
from tests.support import Server, assert_rows, eventually, flat

TRAINER = """
import sys, cellfeed
cells = cellfeed.RemoteDataset(sys.argv[1], batch_size=512, layout="scipy")
batches = iter(cells)
next(batches)
print(cells.stats()["transport"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def server(large):
    with Server(large.folder) as server:
        yield server


def dataset(address, batch_size=512, **connection):
    return RemoteDataset(Connection(address, **connection), batch_size=batch_size, obs=["kind"], layout="scipy")


def rings(pid="self"):
    """Those that a process has mapped. A process that has one open has it mapped too."""
    return {line.split()[5] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:cellfeed-" in line}


def trainer(address, *prefix):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    if prefix:
        return subprocess.Popen([*prefix, sys.executable, "-c", TRAINER, address], **pipes)
    return forks.python(forks.CLIENT, TRAINER, address, **pipes)


@pytest.mark.parametrize("batch_size", [100, 5_000, 40_000])
def test_batches_are_those_of_the_socket_however_many_frames_one_spans(server, large, batch_size):
    shared, plain = dataset(server.address, batch_size), dataset(server.address, batch_size, shared_memory=False)
    kept = list(shared)  # Checked only once every slot has been written over.
    assert assert_rows(kept, large.X) == assert_rows(plain, large.X)
    assert (shared.stats()["transport"], plain.stats()["transport"]) == ("shared memory", "socket")
    assert shared.stats()["bytes"] == pytest.approx(plain.stats()["bytes"], rel=0.01)


def test_frames_that_are_full_of_rows_fit_the_ring(tmp_path):
    values = np.random.default_rng(0).random((8_192, 500), np.float32) + 1
    values[:4_096, 250:] = 0  # So the later rows are larger than the server expects.
    anndata.AnnData(sparse.csr_matrix(values)).write_h5ad(tmp_path / "full.h5ad")
    with Server(tmp_path) as server, grpc.insecure_channel(server.address, client_options(False)) as channel:
        neighbour = {"host": host_identity(), "port": int(server.address.rpartition(":")[2])}
        query, runs = pb.Query(layer="X", order={"sequential": {}}), [{"start": 0, "size": len(values), "count": 1}]
        call = channel.unary_stream("/cellfeed.v1.Feed/Stream", response_deserializer=pb.StreamResponse.FromString)
        responses = call(pb.StreamRequest(query=query, runs=runs, neighbour=neighbour).SerializeToString())
        ring = RingReader.attach(next(response for response in responses if response.HasField("ring")).ring)
        sizes = []
        for response in responses:
            if response.HasField("slot"):
                sizes.append(len(ring.frame(response.slot, 0)))
    assert max(sizes) > LARGEST_FRAME


def test_a_proxy_and_compression_keep_to_the_socket(server, large):
    with Proxy(server.address) as proxy:
        for cells in (dataset(proxy.address), dataset(server.address, compression="zstd")):
            assert_rows(islice(cells, 3), large.X)
            assert cells.stats()["transport"] == "socket"


def test_a_container_with_its_own_processes_keeps_to_the_socket(server):
    prefix = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no new namespaces")
    with trainer(server.address, *prefix) as process:
        assert process.communicate("")[0] == "socket\n"


def test_a_client_that_cannot_open_the_ring_gets_frames_by_the_socket(server):
    neighbour = {"host": host_identity(), "port": int(server.address.rpartition(":")[2])}
    query, runs = pb.Query(layer="X", order={"sequential": {}}), [{"start": 0, "size": 9, "count": 1}]
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_stream("/cellfeed.v1.Feed/Stream", response_deserializer=pb.StreamResponse.FromString)
        responses = list(call(pb.StreamRequest(query=query, runs=runs, neighbour=neighbour).SerializeToString()))
    assert any(response.HasField("ring") for response in responses)
    assert pa.ipc.open_stream(responses[-1].frame).read_all()["index"].to_pylist() == list(range(9))


def test_an_offer_cannot_name_an_ordinary_file(tmp_path):
    with (tmp_path / "notes").open("w+b") as file:
        file.write(bytes(1 << 16))
        file.flush()
        offer = pb.StreamResponse.Ring(pid=os.getpid(), memory=file.fileno(), pipe=file.fileno(), name="x", slots=4)
        assert RingReader.attach(offer) is None
    assert (tmp_path / "notes").read_bytes() == bytes(1 << 16)


def test_a_killed_trainer_leaves_no_ring(server):
    eventually(lambda: not rings(server.process.pid))
    with trainer(server.address) as process:
        assert process.stdout.readline() == "shared memory\n"
        assert len(rings(server.process.pid)) == 1
        process.send_signal(signal.SIGKILL)
    eventually(lambda: not rings(server.process.pid) and not server.counters()["reserved_bytes"])


def test_a_killed_server_changes_no_row_and_leaves_no_ring(large):
    gc.collect()
    before = rings()
    with Server(large.folder, memory="128MiB") as server:
        expected, cells = flat(dataset(server.address, shared_memory=False)), dataset(server.address)
        batches = iter(cells)
        seen = list(islice(batches, 5))
        assert len(rings() - before) == 1
        server.kill()
        server.start()
        seen += batches
        assert [row for batch in assert_rows(seen, large.X) for row in batch] == expected
        assert cells.stats()["reconnects"] and cells.stats()["transport"] == "shared memory"
    assert rings() <= before


def test_a_pass_that_is_collected_in_a_cycle_writes_to_no_other_file(tmp_path):
    """The collector closes the ring's pipe first, and another file may then get its number."""

    def reading(ring):
        try:
            yield
        finally:
            os.dup2(checkpoint, pipe)
            ring.leave()

    checkpoint = os.open(tmp_path / "checkpoint", os.O_WRONLY | os.O_CREAT)
    other_end, pipe = os.pipe()
    cycle = [reading(RingReader(mmap.mmap(-1, 4096), pipe, 2))]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    for descriptor in (other_end, pipe, checkpoint):
        os.close(descriptor)
    assert (tmp_path / "checkpoint").read_bytes() == b""
