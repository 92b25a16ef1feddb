"""S3 that is busy for a while, and where its credentials may come from."""

import http.client
import json
import os
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError, Unavailable
from cellfeed_server.config.options import SourceOptions, SourceSpec
from cellfeed_server.naming import naming
from cellfeed_server.sources.storage import hosts
from cellfeed_server.sources.storage.buckets import BucketFolder
from cellfeed_server.sources.storage.clouds import s3_settings
from tests.server.sources.opened import open_member
from tests.server.sources.test_stores import s3  # noqa: F401  (a fixture)
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, eventually, make_cells, whole

CUT = 0
UNCACHED = {"vfs.s3.connect_max_tries": "1", "vfs.read_ahead_size": "0"}
CODES = {503: "SlowDown", 500: "InternalError", 429: "TooManyRequests", 403: "AccessDenied"}


class Front(BaseHTTPRequestHandler):
    """Stands before moto. It fails object reads, or all requests, while its server has a `fault`."""

    disable_nagle_algorithm = True

    def do_GET(self):
        front = self.server
        if front.fault is not None and (front.fails_lists or "?" not in self.path):
            front.failed += 1
            if front.fault != CUT:
                self.answer(front.fault, [], f"<Error><Code>{CODES[front.fault]}</Code></Error>".encode())
        elif self.path == "/credentials":
            keys = {"AccessKeyId": "pod-key", "SecretAccessKey": "s", "Token": "t"}
            self.answer(200, [], json.dumps({**keys, "Expiration": "2099-01-01T00:00:00Z"}).encode())
        else:
            front.signed = self.headers["Authorization"]
            with closing(http.client.HTTPConnection(front.behind)) as connection:
                connection.request(self.command, self.path, headers=dict(self.headers))
                reply = connection.getresponse()
                self.answer(reply.status, reply.getheaders(), reply.read())

    do_HEAD = do_GET

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in headers or [("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def front(s3, monkeypatch):  # noqa: F811
    with ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        server.client, endpoint, env = s3
        server.behind, server.url = endpoint.removeprefix("http://"), f"http://127.0.0.1:{server.server_port}"
        server.fault, server.fails_lists, server.failed = None, True, 0
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in {**env, "AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": server.url}.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def failing(front, fault, lists=True):
    front.fault, front.fails_lists, front.failed = fault, lists, 0
    try:
        yield
    finally:
        front.fault = None


def upload(front, kind, cells, folder):
    options = write(kind, cells, folder / kind)
    for path in (folder / kind).rglob("*"):
        if path.is_file():
            front.client.upload_file(str(path), "cells", str(path.relative_to(folder)))
    return {**options, "path": f"s3://cells/{kind}", "s3_endpoint": front.url}


def test_a_pass_outlasts_a_slowdown_and_names_it_when_it_does_not(tmp_path, front):
    cells = make_cells(100)
    with Server(datasets={"d": {"sources": [upload(front, "zarr2", cells, tmp_path)]}}) as server:
        cause = r"could not read its data within 1 s .*zarr2: its storage is unavail.*503 SlowDown.*check that storage"
        with failing(front, 503), pytest.raises(cellfeed.Error, match=cause):
            whole(cellfeed.Connection(server.address, retry_for=1))
        batches = []
        with failing(front, 503, lists=False):
            reader = threading.Thread(target=lambda: batches.append(whole(server.address)[1]))
            reader.start()
            eventually(lambda: front.failed > 18, 60)
        reader.join()
        assert assert_rows(batches, cells.X) == [list(range(100))]


def test_only_faults_that_may_pass_are_unavailable(tmp_path, front, monkeypatch):
    monkeypatch.setattr(hosts, "_PAUSES", (0.002,))
    for kind in ("zarr2", "soma"):
        source = upload(front, kind, make_cells(40), tmp_path) | {"tiledb_config": UNCACHED}
        member = open_member(SourceSpec(**source), kind, 2, None, {})
        for fault, error in ((500, Unavailable), (CUT, Unavailable), (403, DataError)):
            with failing(front, fault, lists=False), pytest.raises(error), member.reading():
                member.layers["X"].matrix.read(np.arange(40))
    for fault, error in ((429, Unavailable), (403, DataError)):
        with failing(front, fault), pytest.raises(error), naming("source"):
            member.record.check()
    member.record.check()


def test_a_role_of_a_pod_or_task_needs_no_instance_lookup(tmp_path, front, monkeypatch):
    options, token = SourceOptions(s3_endpoint=front.url), tmp_path / "token"
    token.write_text("token")
    front.client.put_object(Bucket="cells", Key="a", Body=b"")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(DataError, match="no S3 credentials"):
        BucketFolder("s3://cells", options).children()
    with monkeypatch.context() as web_identity:
        web_identity.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
        web_identity.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
        web_identity.setenv("AWS_ENDPOINT_URL_STS", front.url)
        assert not s3_settings("cells", options)["skip_signature"]  # It is not refused.
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{front.url}/credentials")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(token))
    assert BucketFolder("s3://cells", options).children() == ["a"]
    assert "Credential=pod-key/" in front.signed
