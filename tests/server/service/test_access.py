import os
import pkgutil
import subprocess
import sys
from itertools import islice

import grpc
import pytest
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

import cellfeed
from cellfeed import Connection, RemoteDataset
from cellfeed._transport.endpoints import default_authorities
from cellfeed_proto.v1 import feed_pb2 as pb
from tests import namespaces
from tests.network import certificates
from tests.support import Server, assert_rows, run, whole

METHODS = pb.DESCRIPTOR.services_by_name["Feed"].methods


def outcome(channel, method, request, token):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        return "OK", b"".join(channel.unary_stream(method)(request, metadata=metadata))
    except grpc.RpcError as error:
        return error.code().name, error.details().encode()


def test_every_rpc_but_health_needs_a_token_that_covers_the_dataset(atlas, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("# for the lab\nnarrow-token open  # one dataset\n")
    datasets = {name: {"paths": [atlas.folder]} for name in ("open", "private")}
    with (
        Server(datasets=datasets, token_file=tmp_path / "tokens", env={"CELLFEED_TOKENS": "wide-token"}) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        monkeypatch.setenv("CELLFEED_TOKEN", "wide-token")
        running = iter(RemoteDataset(server.address, "private", batch_size=8, repeat=True))
        next(running)
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        assert (
            outcome(channel, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", b"", None)[0]
            == "UNAUTHENTICATED"
        )
        for method in METHODS:
            request, path = getattr(pb, method.input_type.name)(), f"/cellfeed.v1.Feed/{method.name}"
            named = getattr(request, "query", request)
            if hasattr(named, "dataset"):
                named.dataset = "private"
            for token in (None, "wrong-token", "narrow-toke"):
                assert outcome(channel, path, request.SerializeToString(), token)[0] == "UNAUTHENTICATED"
            code, reply = outcome(channel, path, request.SerializeToString(), "narrow-token")
            assert code == "PERMISSION_DENIED" if hasattr(named, "dataset") else b"private" not in reply

        narrow = Connection(server.address, token="narrow-token")
        assert "narrow-token" not in repr(narrow)
        batches = iter(RemoteDataset(narrow, batch_size=500, repeat=True, layout="scipy"))
        assert_rows(islice(batches, 3), atlas.cells.X)
        (tmp_path / "tokens").write_text("")
        server.reload()
        with pytest.raises(cellfeed.Error, match="token is missing or unknown"):
            list(batches)
        assert_rows(islice(running, 500), atlas.cells.X)
        assert "-token" not in server.log


def test_tls_and_mutual_tls(atlas, tmp_path):
    certificates(tmp_path)
    ca, own = tmp_path / "ca.pem", {"cert": tmp_path / "client.pem", "key": tmp_path / "client.key"}
    options = {"tls_cert": tmp_path / "server.pem", "tls_key": tmp_path / "server.key"}
    with Server(atlas.folder, **options) as plain, Server(atlas.folder, **options, tls_client_ca=ca) as mutual:
        for server, tls in ((plain, ca), (mutual, {"ca": ca, **own})):
            assert_rows([whole(Connection(server.address, tls=tls))[1]], atlas.cells.X)
        for server, tls in ((plain, None), (plain, True), (plain, {"ca": ca, "server_name": "other"}), (mutual, ca)):
            with pytest.raises(cellfeed.Error, match="TLS"):
                cellfeed.connect(Connection(server.address, tls=tls, retry_for=0.2))
        assert run("ls", plain.address, "--tls-ca", ca).returncode == 0
    (line,) = run(
        "serve", atlas.folder, "--listen=127.0.0.1:0", "--tls-cert", ca, "--tls-key", own["key"]
    ).stderr.splitlines()
    assert "client.key" in line


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
def test_tls_with_no_authority_named_trusts_the_systems_and_grpcs(atlas, tmp_path, monkeypatch):
    certificates(tmp_path)
    ca, own = tmp_path / "ca.pem", {"cert": tmp_path / "client.pem", "key": tmp_path / "client.key"}
    hashed, other = tmp_path / "hashed", tmp_path / "other"
    for folder in (hashed, other):
        folder.mkdir()
    (hashed / "0123abcd.0").symlink_to(ca)
    certificates(other)

    def datasets(tls):
        return len(cellfeed.connect(Connection(server.address, tls=tls, retry_for=5)).datasets())

    with Server(atlas.folder, tls_cert=tmp_path / "server.pem", tls_key=tmp_path / "server.key") as server:
        for name, value in (
            ("SSL_CERT_FILE", ca),
            ("SSL_CERT_DIR", f"{other}:{hashed}"),
            ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", ca),
        ):
            with monkeypatch.context() as patch:
                patch.setenv(name, str(value))
                assert datasets(True) == datasets(own) == datasets({"server_name": "localhost"}) == 1
                with pytest.raises(cellfeed.Error, match="TLS"):
                    datasets(other / "ca.pem")
        assert run("ls", server.address, "--tls", env={**os.environ, "SSL_CERT_FILE": str(ca)}).returncode == 0
        monkeypatch.setenv("SSL_CERT_FILE", str(other / "ca.pem"))
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))  # Its ca.pem has no hashed name.
        with pytest.raises(cellfeed.Error, match="TLS"):
            datasets(True)
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)
    bundled = x509.load_pem_x509_certificates(pkgutil.get_data("grpc._cython", "_credentials/roots.pem"))
    assert set(bundled) < set(x509.load_pem_x509_certificates(default_authorities()))


def test_one_command_makes_a_token_and_a_certificate(atlas, tmp_path, monkeypatch):
    keys = tmp_path / "keys"
    assert "cellfeed credentials" in run("serve", atlas.folder, "--listen=127.0.0.1:0", "--credentials", keys).stderr
    assert "no port" in run("credentials", keys, "storage:50051").stderr
    assert run("credentials", keys, "storage", "127.0.0.2").returncode == 0
    made = {path.name: path.read_text() for path in keys.iterdir()}
    assert [path for path in (keys, *keys.iterdir()) if path.stat().st_mode & 0o077] == []
    assert run("credentials", keys, "storage").returncode == 0
    assert "delete tls.crt and tls.key" in run("credentials", keys, "another-host").stderr
    assert made == {path.name: path.read_text() for path in keys.iterdir()}
    assert run("credentials", tmp_path / "unrelated", "127.0.0.2").returncode == 0

    with Server(atlas.folder, listen="127.0.0.2:0", credentials=keys) as server:
        with pytest.raises(cellfeed.Error, match="token is missing"):
            whole(Connection(server.address, tls=keys / "tls.crt"))
        monkeypatch.setenv("CELLFEED_TOKEN", made["tokens"])
        for tls in (keys / "tls.crt", made["tls.crt"], {"ca": keys / "tls.crt", "server_name": "storage"}):
            assert_rows([whole(Connection(server.address, tls=tls))[1]], atlas.cells.X)
        with pytest.raises(cellfeed.Error, match="TLS"):
            whole(Connection(server.address, tls=tmp_path / "unrelated/tls.crt", retry_for=0.2))
        for authority in (keys / "tls.crt", made["tls.crt"]):
            monkeypatch.setenv("CELLFEED_TLS", f"{server.address}={authority}")
            for address in (server.address, atlas.address):  # The second has no TLS.
                assert_rows([whole(address)[1]], atlas.cells.X)
        monkeypatch.setenv("CELLFEED_TLS", str(keys / "tls.crt"))
        with pytest.raises(cellfeed.Error, match="CELLFEED_TLS is not HOST:PORT=FILE"):
            whole(server.address)


@pytest.mark.skipif(not namespaces.available(), reason="an open address is tried only in a network namespace")
def test_an_open_address_carries_tokens_in_clear_only_with_no_tls(atlas, tmp_path):
    (tmp_path / "tokens").write_text("a-token")
    (tmp_path / "cellfeed.toml").write_text("[server]\nno_tls = true")
    with namespaces.Network("server") as network:
        serve = [*network.on("server"), sys.executable, "-m", "cellfeed", "serve", atlas.folder]
        for options in (["--listen=0.0.0.0:0"], [f"--listen={network.addresses['server']}:0", "--no-auth"]):
            command = [*serve, "--token-file", tmp_path / "tokens", *options]
            (line,) = subprocess.run(command, capture_output=True, text=True, timeout=100).stderr.splitlines()
            assert "--no-tls" in line and "cellfeed credentials" in line
        for options in ({"no_tls": True}, {"config": tmp_path / "cellfeed.toml"}):
            options |= {"listen": "0.0.0.0:0", "token_file": tmp_path / "tokens"}
            with Server(atlas.folder, prefix=network.on("server"), **options) as server:
                assert server.address.startswith("0.0.0.0:")
