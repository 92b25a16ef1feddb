import json
import re
import signal
import socket
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import cellfeed
from tests.support import Server, eventually, free_port, make_cells, public, run


def assert_one_line(result, *words):
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.h5ad", "no such file"), ("cut.h5ad", "truncated"), ("text.h5ad", "not an HDF5 file")]
)
def test_a_bad_file_stops_the_command_with_one_line(atlas, tmp_path, name, cause):
    (tmp_path / "cut.h5ad").write_bytes((atlas.folder / "part0.h5ad").read_bytes()[:50_000])
    (tmp_path / "text.h5ad").write_text("not data")
    assert_one_line(run("serve", tmp_path / name, "--listen", "127.0.0.1:0"), name, cause)
    with pytest.raises(cellfeed.Error, match=f"{name}.*{cause}"):
        cellfeed.local(tmp_path / name)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--memory", "lots"], ["memory", "'lots'", "8GiB"]),
        (["--memroy", "1GiB"], ["--memroy", "--memory"]),
        (["--listen", "50051"], ["--listen", "HOST:PORT"]),
        (["--listen", "0.0.0.0:0"], ["--no-auth"]),
        (["--listen", "127.0.0.1:0", "--layer", "splicd"], ["part0.h5ad", "did you mean 'spliced'"]),
    ],
)
def test_a_bad_argument_stops_the_command_with_one_line(atlas, arguments, words):
    assert_one_line(run("serve", atlas.folder, *arguments), *words)


def test_a_taken_port_stops_the_command_with_one_line(atlas):
    assert_one_line(run("serve", atlas.folder, "--listen", atlas.address), atlas.address, "in use")


def test_with_no_server_the_client_gives_up_and_names_the_address():
    address = f"127.0.0.1:{free_port()}"
    assert_one_line(run("ls", address, "--retry-for", "0.2"), address, "0.2 s")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for target in (address, f"127.0.0.1:{mute.getsockname()[1]}"):
            with pytest.raises(cellfeed.Error, match=f"no answer from {target} within 1 s"):
                cellfeed.RemoteDataset(cellfeed.Connection(target, retry_for=1), batch_size=8)


def test_health_reflection_and_a_clean_stop(atlas):
    with Server(atlas.folder, env={}) as server, grpc.insecure_channel(server.address) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        assert "cellfeed.v1.Feed" in ProtoReflectionDescriptorDatabase(channel).get_services()
        assert not any("torch" in area.path for area in psutil.Process(server.process.pid).memory_maps())
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0
        assert all(json.loads(line)["event"] for line in server.log.splitlines())


def test_reports_agree_with_the_files(atlas):
    (listed,) = json.loads(run("ls", atlas.address, "--json").stdout)
    assert (listed["name"], listed["n_cells"], listed["n_genes"], listed["n_sources"]) == ("atlas", 1003, 300, 3)
    served = json.loads(run("describe", atlas.address, "--json").stdout)
    inspected = json.loads(run("inspect", atlas.folder, "--name", "atlas", "--json").stdout)
    assert served["fingerprint"] == inspected["fingerprint"] and served["columns"] == inspected["columns"]
    assert [(s["n_cells"], s["fast_path"], s["storage"]) for s in inspected["sources"]] == [
        (401, True, "csr, plain"),
        (2, True, "csr, gzip"),
        (600, True, "csr, lzf"),
    ]
    assert {layer["name"]: layer["values"] for layer in served["layers"]} == {"X": "counts", "spliced": "counts"}
    assert "part2.h5ad" in run("describe", atlas.address).stdout


def test_skip_bad_logs_each_file_left_out(tmp_path):
    make_cells(5, **{"[bold]\x1b[2J": range(5)}).write_h5ad(tmp_path / "good.h5ad")
    (tmp_path / "bad.h5ad").write_bytes(b"")
    (tmp_path / "notes.txt").write_text("not a source")
    result = run("inspect", tmp_path)
    assert_one_line(result, "bad.h5ad", "empty")
    assert "good.h5ad" in result.stdout and r"[bold]\x1b[2J" in result.stdout
    with Server(tmp_path, skip_bad=True) as server:
        assert cellfeed.connect(server.address).datasets()[0]["n_cells"] == 5
        assert "bad.h5ad" in server.log


def test_a_local_server_ends_when_its_parent_is_killed(atlas):
    script = f"import cellfeed, time; print(cellfeed.local({str(atlas.folder)!r}).pid, flush=True); time.sleep(100)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_importing_the_client_brings_in_no_framework_and_no_storage():
    script = """
import sys, cellfeed
assert not {"torch", "lightning", "scvi", "ray", "torchdata", "accelerate", "sklearn", "numba"} & set(sys.modules)
[getattr(cellfeed, name) for name in cellfeed.__all__]
assert not {"h5py", "zarr", "tiledb", "tiledbsoma", "anndata", "cellfeed_server", "lightning"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_demo_trains_on_a_real_file():
    result = run("demo", public("counts_scp1884.h5ad"), "--epochs", "3")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+), [\d,]+ cells/s", result.stdout)]
    assert (result.returncode, len(losses)) == (0, 3), result.stderr
    assert "'Celltype'" in result.stdout and losses[2] < losses[1] < losses[0]
