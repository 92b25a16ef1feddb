"""What a host's other users can and cannot get. Tests that become another user need root."""

import json
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

import cellfeed
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.service import peers
from cellfeed_server.service.peers import SocketEnd
from tests import forks
from tests.support import Server, assert_rows, run, whole, write_files
from tests.web import WebServer

OTHER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the user of a connection")
METHODS = [f"/cellfeed.v1.Feed/{method.name}" for method in pb.DESCRIPTOR.services_by_name["Feed"].methods]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
HEALTH = "/grpc.health.v1.Health/Check"
CALLS = f"""
import grpc, json, os, sys
os.setgid({OTHER}), os.setuid({OTHER})
address, token, *methods = sys.argv[1:]
found = []
with grpc.insecure_channel(address) as channel:
    for method in methods:
        try:
            list(channel.unary_stream(method)(b"", metadata=[("authorization", "Bearer " + token)]))
            found.append("OK")
        except grpc.RpcError as error:
            found.append(error.code().name + ": " + error.details())
print(json.dumps(found))
"""


def python(program, *arguments):
    result = forks.run_forked(forks.CLIENT, [sys.executable, "-c", program, *arguments], 100)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def listener_on(host):
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip(f"this machine has no address {host}")


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "[::1]", "localhost"])
def test_with_no_tokens_every_call_admits_only_the_servers_own_user(atlas, host):
    listener_on(host.strip("[]")).close()
    with Server(atlas.folder, listen=f"{host}:0") as server:
        *refused, health = python(CALLS, server.address, "a-guess", *METHODS, REFLECTION, HEALTH)
        assert all(answer.startswith("UNAUTHENTICATED") and "--token-file" in answer for answer in refused)
        assert health == "OK"
        assert_rows([whole(server.address)[1]], atlas.cells.X)
        with grpc.insecure_channel(server.address) as channel:
            (services,) = channel.unary_stream(REFLECTION)(b"\x3a\x00")  # list_services.
        assert b"cellfeed.v1.Feed" in services
        assert server.counters()["errors"] == len(refused)


def test_callers_that_have_left_are_no_errors(atlas):
    with Server(atlas.folder) as server:
        for seconds in [0.0002, 0.001, 0.005] * 20:
            with grpc.insecure_channel(server.address) as channel:
                call = channel.unary_stream("/cellfeed.v1.Feed/List")
                list(call(b""))
                for replies in [call(b"", timeout=seconds) for _ in range(10)]:
                    replies.cancel()
        assert server.counters()["errors"] == 0


@needs_root
def test_a_token_or_no_auth_admits_another_user(atlas, tmp_path):
    (tmp_path / "tokens").write_text("a-token")
    for options in ({"token_file": tmp_path / "tokens"}, {"no_auth": True}):
        with Server(atlas.folder, **options) as server:
            assert python(CALLS, server.address, "a-token", "/cellfeed.v1.Feed/Describe") == ["OK"]


@linux_only
@pytest.mark.parametrize("ask", [peers.ask_the_kernel, peers.read_the_tables])
@pytest.mark.parametrize("dialled", ["127.0.0.1", "::ffff:127.0.0.1", "::1"])
def test_only_an_open_connection_has_a_user(ask, dialled):
    listener_on("::1" if ":" in dialled else dialled).close()
    with listener_on(dialled.removeprefix("::ffff:")) as listener:
        server = SocketEnd.of(*listener.getsockname()[:2])
        with socket.create_connection((dialled, server.port)) as client:
            accepted, _ = listener.accept()
            peer = SocketEnd.of(*client.getsockname()[:2])
            assert ask(peer, server) == os.geteuid()
            assert ask(server, server) is None  # A listener is no connection.
        assert ask(peer, server) is None
        accepted.close()
        assert ask(peer, server) is None  # TIME_WAIT, which is listed as root's.


WITHOUT_USERS = """
import os, pathlib, sys, cellfeed
with cellfeed.local(sys.argv[1]) as server:
    assert cellfeed.connect(server.address).datasets()[0]["n_cells"] == 1003
    (file,) = pathlib.Path.home().glob(".cache/cellfeed/*")
    assert file.stat().st_mode & 0o077 == 0
    for token in ("", "a-guess"):
        try:
            cellfeed.connect(cellfeed.Connection(server.address, token=token)).datasets()
        except cellfeed.Error as error:
            print(error)
assert not file.exists()
"""


@linux_only
def test_where_users_cannot_be_told_apart_a_private_token_admits_the_own_user(atlas, tmp_path):
    unmapped = ["unshare", "--user"]  # Every user has the same number in there.
    if subprocess.run([*unmapped, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are switched off")
    command = [*unmapped, sys.executable, "-c", WITHOUT_USERS, atlas.folder]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("admits only the user who started it") == 2


@linux_only
def test_a_local_servers_paths_and_options_are_on_no_command_line(tmp_path):
    cells = write_files(tmp_path, [30])
    with WebServer(tmp_path) as web:
        url = web.url.replace("//", "//me:PASSWORD@") + "/part0.h5ad?signature=SIGNED"
        # The setting is longer than a pipe holds, and than an argument may be.
        with cellfeed.local(url, name="NAMED", constants={"key": "SECRET" * 50_000}) as server:
            line = Path(f"/proc/{server.pid}/cmdline").read_text()
            assert_rows([whole(server.address, "NAMED")[1]], cells.X)
    assert [word for word in ("PASSWORD", "SIGNED", "NAMED", "SECRET", "part0") if word in line] == []


def open_to_others(cache):
    return [path for path in (cache / "v1", *(cache / "v1").iterdir()) if stat.S_IMODE(path.lstat().st_mode) & 0o077]


def test_the_disk_cache_is_private_whatever_was_there(atlas, tmp_path):
    (tmp_path / "v1").mkdir()
    for source_is_read in (True, False):
        subprocess.run(["chmod", "-R", "a+rX", tmp_path], check=True)
        with Server(atlas.folder, cache_dir=tmp_path) as server:
            assert_rows([whole(server.address)[1]], atlas.cells.X)
            assert (server.counters()["misses"] > 0) == source_is_read
        assert len(list((tmp_path / "v1").iterdir())) > 3 and open_to_others(tmp_path) == []
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


@needs_root
def test_files_and_links_that_another_user_left_in_the_cache_get_no_cells(atlas, tmp_path):
    cache, elsewhere = tmp_path / "cache", tmp_path / "elsewhere"
    with Server(atlas.folder, cache_dir=cache) as server:
        whole(server.address)
    replaced, linked = sorted((cache / "v1").iterdir(), key=lambda path: path.stat().st_size)[-2:]
    replaced.write_bytes(b"")
    os.chown(replaced, OTHER, OTHER)
    (tmp_path / "theirs").hardlink_to(replaced)
    linked.unlink()
    linked.symlink_to(elsewhere)
    with Server(atlas.folder, cache_dir=cache) as server:
        assert_rows([whole(server.address)[1]], atlas.cells.X)
    assert (tmp_path / "theirs").stat().st_size == 0 and not elsewhere.exists()
    assert replaced.stat().st_size > 0 and open_to_others(cache) == []


@needs_root
@pytest.mark.parametrize("theirs", ["cache", "cache/v1", "link"])
def test_another_users_cache_folder_is_refused(atlas, tmp_path, theirs):
    (tmp_path / "cache/v1").mkdir(parents=True)
    (tmp_path / "link").symlink_to("cache")
    os.lchown(tmp_path / theirs, OTHER, OTHER)
    result = run("serve", atlas.folder, "--listen=127.0.0.1:0", "--cache-dir", tmp_path / theirs.partition("/")[0])
    assert f"{tmp_path / theirs} belongs to another user" in result.stderr and "--cache-dir" in result.stderr
    assert result.returncode == 1 and list((tmp_path / "cache/v1").iterdir()) == []
