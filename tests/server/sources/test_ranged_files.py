"""One file by path or URL: its ranges, its version and its faults."""

import itertools
import os
import pickle

import numpy as np
import pytest

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.storage.opening import open_file
from tests.web import CUT_BODY, NO_ANSWER, WebServer

DATA = np.random.default_rng(0).bytes(5 << 20)


@pytest.fixture
def web(tmp_path):
    (tmp_path / "a b").write_bytes(DATA)
    with WebServer(tmp_path) as server:
        yield server


def opened(path):
    spec = SourceSpec(path=str(path))
    return open_file(spec.path, spec)


def test_ranges_in_any_order_are_the_files_bytes(web, tmp_path):
    starts = [4 << 20, 0, 10, 10, 7, len(DATA), 300, (2 << 20) - 5]
    stops = [len(DATA), 20, 5 << 20, 12, 7, len(DATA), 400, (2 << 20) + 20]
    for path in (tmp_path / "a b", f"{web.url}/a b", f"{web.url}/moved/a%20b?x=1"):
        file = pickle.loads(pickle.dumps(opened(path)))
        assert file.size == len(DATA)
        assert [part.tobytes() for part in file.read_ranges(starts, stops)] == [
            DATA[start:stop] for start, stop in zip(starts, stops, strict=True)
        ]
        with file.stream() as stream:
            assert (stream.seek(-9, 2), stream.read(4), stream.read()) == (len(DATA) - 9, DATA[-9:-5], DATA[-5:])
        with pytest.raises(DataError, match="truncated"):
            file.read_ranges([0], [len(DATA) + 1])


def test_near_ranges_share_a_request(web):
    file = opened(f"{web.url}/a b")
    web.requests.clear()
    file.read_ranges([5000, 0, 1 << 20], [6000, 100, (1 << 20) + 1])
    assert sorted(web.requests) == [("a b", 0, 6000), ("a b", 1 << 20, (1 << 20) + 1)]


@pytest.mark.parametrize("validators", [("ETag",), ("Last-Modified",), ()])
def test_a_replaced_file_is_noticed_whatever_its_server_says_of_versions(web, tmp_path, validators):
    web.validators = validators
    file, faults = opened(f"{web.url}/a b"), itertools.chain([503, CUT_BODY, NO_ANSWER], itertools.repeat(None))
    web.fault = faults.__next__
    assert file.read(100, 9000) == DATA[100:9000]
    (tmp_path / "a b").write_bytes(DATA[:-1] + b"x")
    os.utime(tmp_path / "a b", (1e9, 1e9))
    for action in (file.check, lambda: file.read(100, 9000)):
        with pytest.raises(DataError, match="changed or replaced"):
            action()
    assert opened(f"{web.url}/a b").version != file.version
    (tmp_path / "a b").unlink()
    with pytest.raises(DataError, match="deleted or moved"):
        file.check()


def test_refusals_give_their_cause_and_no_secret(web):
    with pytest.raises(FileNotFoundError, match="no such file"):
        opened(f"{web.url}/other")
    web.admits = lambda method, query, headers: (query, headers["Authorization"]) == ("sig=good", "Basic dTpw")
    assert opened(web.url.replace("//", "//u:p@") + "/a b?sig=good").path == f"{web.url}/a b"
    with pytest.raises(DataError, match=r"403 AccessDenied.*expired") as caught:
        opened(f"{web.url}/a b?sig=hush")
    assert "hush" not in str(caught.value)
    web.admits, web.ranges = lambda *request: True, False
    with pytest.raises(DataError, match="ignores range requests"):
        opened(f"{web.url}/a b")
