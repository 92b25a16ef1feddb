"""Servers that the sources' tests share."""

import socket
import subprocess
import sys
from contextlib import closing

import pytest

from cellfeed_server.store.store import Store
from tests.support import eventually, free_port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def moto():
    """A client of one S3 server, and its port."""
    import boto3

    port = free_port()
    keys = {"aws_access_key_id": "uploader", "aws_secret_access_key": "uploader"}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
            eventually(lambda: is_listening(port))
            yield client, port
        finally:
            process.kill()


@pytest.fixture
def store():
    with closing(Store(1 << 26, threads=1)) as store:
        yield store
