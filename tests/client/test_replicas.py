import json
import signal
import socket
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

import cellfeed
from cellfeed import Connection, Controls, Grouped, RemoteDataset, Shuffle
from tests.support import Server, assert_rows, free_port, indices, run, write_files


def stream(address, **options):
    return RemoteDataset(
        address, **{"batch_size": 512, "layout": "scipy", "obs": ["kind"], "order": Shuffle(64, 4096), **options}
    )


@pytest.fixture
def three(large):
    with ExitStack() as stack:
        yield [stack.enter_context(Server(large.folder, name="d")) for _ in range(3)]


def test_three_replicas_give_one_servers_batches_and_share_the_reading(large, three):
    addresses = [server.address for server in three]
    merged = assert_rows(stream(addresses), large.X)
    read = [server.counters()["source_bytes"] for server in three]
    assert max(read) <= 0.4 * large.stored and sum(read) == pytest.approx(large.stored, rel=0.01)
    warmed = json.loads(run("warm", ",".join(addresses), "--json").stdout)
    assert sum(entry["cached_cells"] for entry in warmed) == large.n
    assert [server.counters()["source_bytes"] for server in three] == read
    assert merged == indices(stream(addresses[0]))
    for options in ({"order": Grouped("donor", 4, Controls("depth < 99", "kind"))}, {"layer": None}, {"batch_size": 1}):
        both = [
            list(islice(stream(address, rank=1, world_size=2, **options), 9)) for address in (addresses, addresses[0])
        ]
        for one, other in zip(*both, strict=True):
            for key in ("index", "obs"):
                np.testing.assert_equal(one[key], other[key])
                np.testing.assert_equal(one.get("controls", one)[key], other.get("controls", other)[key])
            if "layer" not in options:
                assert_rows([one, other], large.X)
            if "order" in options:
                assert_rows([one["controls"], other["controls"]], large.X)


def test_a_lost_replica_and_a_rolling_restart_change_no_batch(large, three):
    expected = indices(islice(stream(three[0].address, repeat=True), 1200))
    cells = stream([server.address for server in three], repeat=True)
    batches = iter(cells)
    seen = assert_rows(islice(batches, 5), large.X)
    three[1].kill()
    seen += assert_rows(islice(batches, 295), large.X)
    assert len(list(stream([server.address for server in three]))) == 79
    three[1].start()
    for server in three:
        server.process.send_signal(signal.SIGTERM)
        server.process.wait()
        seen += assert_rows(islice(batches, 150), large.X)
        server.start()
        seen += indices(islice(batches, 150))
    assert seen == expected
    assert cells.stats()["reconnects"] >= 3


def test_a_replica_with_other_data_is_refused_by_name_and_one_stored_otherwise_is_not(tmp_path):
    cells = write_files(tmp_path / "plain", [3_000], genes=500)
    write_files(tmp_path / "gzip", [3_000], "gzip", genes=500)
    write_files(tmp_path / "other", [3_000], genes=500, density=0.2)
    with ExitStack() as stack:
        plain, gzip, other = (
            stack.enter_context(Server(tmp_path / name, name="d")) for name in ("plain", "gzip", "other")
        )
        assert assert_rows(stream([plain.address, gzip.address]), cells.X) == indices(stream(plain.address))
        with pytest.raises(cellfeed.Error, match=f"replica {other.address}: dataset 'd' has fingerprint"):
            stream([plain.address, other.address, gzip.address])
        other.kill()
        late = stream([plain.address, other.address])
        other.start()
        with pytest.raises(cellfeed.Error, match=f"{other.address}: dataset 'd': its source 'part0.h5ad' changed"):
            list(late)


def test_a_name_with_several_addresses_stands_for_them_all(atlas, monkeypatch):
    port, hosts, resolve = free_port(), ("127.0.0.2", "127.0.0.3"), socket.getaddrinfo
    with (
        Server(atlas.folder, listen=f"{hosts[0]}:{port}") as one,
        Server(atlas.folder, listen=f"{hosts[1]}:{port}") as other,
    ):
        # The system's resolver is not a test's to change; tests/deploy does this with a real hosts file.
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda _, *rest, **more: [x for host in hosts for x in resolve(host, *rest, **more)]
        )
        assert len(assert_rows(stream(Connection(f"replicas.test:{port}")), atlas.cells.X)) == 2
        monkeypatch.undo()
        assert 0 < one.counters()["sent_cells"] == 1003 - other.counters()["sent_cells"] < 1003
