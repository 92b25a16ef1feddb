"""What each stream is promised, though it has a thread of the server to itself."""

import fcntl
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice

import grpc
import pyarrow as pa
import pytest

from cellfeed import Connection, RemoteDataset, Sequential
from cellfeed_proto.v1 import feed_pb2 as pb
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, eventually, make_cells

MOST_STREAMS = 1_024
# With little read ahead, a stream that is not being read stalls after a frame or two.
SMALL_BUFFERS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def open_stream(channel, start=0, size=10**6, dataset="", **order):
    query = pb.Query(dataset=dataset, layer="X", order=pb.Order(**order or {"sequential": {}}))
    request = pb.StreamRequest(query=query, runs=[{"start": start, "size": size, "stride": size, "count": 1}])
    call = channel.unary_stream("/cellfeed.v1.Feed/Stream", response_deserializer=pb.StreamResponse.FromString)
    return call(request.SerializeToString())


def next_rows(call):
    """The row numbers in the next frame, after any heartbeats."""
    frame = next(response.frame for response in call if response.frame)
    return pa.ipc.open_stream(frame).read_all()["index"].to_pylist()


def test_the_stated_number_of_streams_flow_and_one_more_is_refused_until_one_ends(atlas):
    with (
        Server(atlas.folder, memory="64MiB", log_level="warning") as server,
        grpc.insecure_channel(server.address, SMALL_BUFFERS) as channel,
    ):
        calls = [open_stream(channel, start) for start in range(MOST_STREAMS)]
        seen = [next_rows(call) for call in calls]
        assert server.counters()["streams"] == MOST_STREAMS
        with pytest.raises(grpc.RpcError) as refusal:
            next_rows(open_stream(channel))
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "streams is 1,025, past the limit of 1,024; use fewer workers" in refusal.value.details()

        for start, (call, rows) in enumerate(zip(calls, seen, strict=True)):
            rows += next_rows(call) + next_rows(call)
            assert rows == [position % atlas.n for position in range(start, start + len(rows))]
        calls[0].cancel()
        eventually(lambda: server.counters()["streams"] == MOST_STREAMS - 1)
        eventually(lambda: is_admitted(channel))


def test_a_crowd_gets_its_frames_room_from_a_full_cache_that_its_own_windows_hold(tmp_path):
    budget, crowd = 16 << 20, 24
    make_cells(20_000, genes=3_000, density=0.25).write_h5ad(tmp_path / "a.h5ad")
    with (
        Server(tmp_path / "a.h5ad", memory=budget, cache_dir=tmp_path / "cache") as server,
        grpc.insecure_channel(server.address, SMALL_BUFFERS) as channel,
    ):
        list(RemoteDataset(server.address, batch_size=512, layout="scipy"))
        assert server.counters()["ram_cache_bytes"] > 0.7 * budget
        calls = [open_stream(channel, shuffle={"block_size": 1, "window": 1 << 16}) for _ in range(crowd)]

        def smallest_frame():
            return min(len(next(response.frame for response in call if response.frame)) for call in calls)

        # Frames may have half of the budget, and each is held twice.
        eventually(lambda: smallest_frame() > 0.8 * budget / 2 / crowd / 2, seconds=10)


def is_admitted(channel):
    try:
        return next_rows(open_stream(channel, size=3)) == [0, 1, 2]
    except grpc.RpcError:
        return False


@contextmanager
def stalled(folder):
    """Whoever opens a file in the folder waits until the block ends, as on storage that hangs."""
    with ExitStack() as stack:
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            file = stack.enter_context(path.open("r+b"))
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The default signal to a lease's holder would end it.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield


@pytest.mark.skipif(not hasattr(fcntl, "F_SETLEASE"), reason="file leases need Linux")
def test_a_stream_gets_heartbeats_while_its_rows_are_slow_to_come(tmp_path):
    source = make_cells(500)
    write("zarr2", source, tmp_path / "a.zarr")
    with Server(tmp_path) as server, grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(1) as pool:
        impatient = Connection(server.address, retry_for=0)
        cells = RemoteDataset(impatient, batch_size=500, order=Sequential(), layout="scipy")
        with stalled(tmp_path / "a.zarr/X/data"):
            batches, call = pool.submit(list, cells), open_stream(channel, size=500)
            # Heartbeats that come before the query is resolved carry no times.
            heartbeats = list(islice((response for response in call if response.HasField("times")), 3))
            assert [response.frame for response in heartbeats] == [b""] * 3 and not batches.done()
        assert next_rows(call) == list(range(500))
        assert assert_rows(batches.result(), source.X) == [list(range(500))]
        assert cells.stats()["reconnects"] == 0
