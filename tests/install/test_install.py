"""Installs into new environments, and runs what was installed from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import anndata
import pytest

import cellfeed
from tests.support import ROOT, assert_rows, free_port, public, whole

pytestmark = pytest.mark.timeout(1200)


def check(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin/python"

    @classmethod
    def new(cls, folder):
        check(sys.executable, "-m", "venv", folder)
        return cls(folder)

    def install(self, *requirements, pinned=True):
        check(
            self.python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            *(["-c", ROOT / "constraints.txt"] * pinned),
            *requirements,
        )

    def packages(self):
        return {entry["name"].lower() for entry in json.loads(check(self.python, "-m", "pip", "list", "--format=json"))}

    def assert_demo_learns(self):
        output = check(self.folder / "bin/cellfeed", "demo", "--epochs=2", cwd=self.folder)
        first, second = map(float, re.findall(r"loss ([\d.]+)", output))
        assert second < first


WITHOUT_TORCH = """
import sys, cellfeed
from sklearn.linear_model import SGDClassifier
steps = [cellfeed.Log1p()]
cells = cellfeed.RemoteDataset(sys.argv[1], batch_size=100, obs=["cell_type"], layout="scipy", preprocess=steps)
model = SGDClassifier(random_state=0)
for batch in [*cells, *cells, *cells]:
    model.partial_fit(batch["X"], batch["obs"]["cell_type"], classes=range(len(cells.categories["cell_type"])))
assert model.score(batch["X"], batch["obs"]["cell_type"]) > 0.4
tensors = lambda: cellfeed.RemoteDataset(sys.argv[1], batch_size=8)
for attempt in (tensors, lambda: cellfeed.local("."), lambda: cellfeed.RemoteDataModule):
    try:
        attempt()
    except cellfeed.Error as error:
        print(error)
"""


def test_a_wheel_from_the_bare_client_to_the_oldest_dependencies(lab, tmp_path):
    check(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    (wheel,), env = tmp_path.glob("*.whl"), Environment.new(tmp_path / "env")
    env.install(wheel, "scikit-learn")
    assert not env.packages() & {"h5py", "zarr", "tiledb", "tiledbsoma", "torch"}
    output = check(env.python, "-c", WITHOUT_TORCH, lab.address, cwd=tmp_path)
    assert re.findall(r"cellfeed\[(\w+)\]", output) == ["torch", "server", "lightning"]

    env.install(f"{wheel}[torch,server]")
    env.assert_demo_learns()

    floors = dict(
        entry.split(">=") for entry in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    oldest = [f"{name}=={floors[name]}" for name in ("grpcio", "protobuf", "pyarrow")]
    env.install(f"{wheel}[soma,tiledb,plot]", "pytest-timeout", "pytest-xdist", "hypothesis", "psutil")
    env.install(
        *oldest, *(f"grpcio-{name}=={floors['grpcio']}" for name in ("health-checking", "reflection")), pinned=False
    )
    options = ["-q", "-n2", "--dist=loadgroup", "-pno:cacheprovider", f"--basetemp={tmp_path}/runs"]
    assert " passed" in check(env.python, "-m", "pytest", *options, "tests/client", "tests/proto", cwd=ROOT)

    # The kernel cache rests on numba's private hooks. Its tests need none of the server's libraries.
    env.install(*(f"{name}=={floors[name]}.*" for name in ("numba", "numpy", "scipy")), pinned=False)
    options += ["--noconftest", "tests/proto/test_kernel_cache.py"]
    assert " passed" in check(env.python, "-m", "pytest", *options, cwd=ROOT)


def test_an_install_from_a_git_url_runs_the_demo(tmp_path):
    env = Environment.new(tmp_path / "env")
    env.install(f"cellfeed[torch,server] @ git+file://localhost{ROOT}")
    env.assert_demo_learns()


def test_the_dockerfiles_steps_give_a_server_with_no_torch(tmp_path):
    path, env = public("counts_scp1884.h5ad"), Environment(tmp_path / "opt")
    text = (ROOT / "Dockerfile").read_text().replace("/opt/cellfeed", str(env.folder))
    build, final = (
        [line.split(" ", 1) for line in stage.splitlines() if line[:1].isupper()] for stage in text.split("\nFROM ")[1:]
    )
    source, variables = (
        tmp_path / "src",
        {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"},
    )
    source.mkdir()
    for word, rest in build:
        if word == "ARG":
            variables.update([rest.split("=")])
        elif word == "COPY":
            *names, target = rest.split()
            for name in names:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
        elif word == "RUN":
            check("sh", "-c", rest, cwd=source, env=variables)
    shutil.rmtree(source)
    assert "torch" not in env.packages() and dict(final)["USER"] != "0"

    ports = {old: free_port() for old in ("50051", "50052", "9464")}

    def local(line):
        line = re.sub(r"[\d.]+:(\d+)", lambda match: f"127.0.0.1:{ports[match[1]]}", line[line.index("[") :])
        return json.loads(re.sub("/(cache|keys)", rf"{tmp_path}/\1", line).replace('"/data"', f'"{path}"'))

    variables.update(PATH=f"{env.folder}/bin:{os.environ['PATH']}")
    keys = tmp_path / "keys"
    check("cellfeed", "credentials", keys, env=variables)
    health = local(dict(final)["HEALTHCHECK"])
    assert subprocess.run(health, env=variables, capture_output=True).returncode == 1
    command = [*local(dict(final)["ENTRYPOINT"]), *local(dict(final)["CMD"])]
    with subprocess.Popen(command, env=variables, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            check(*health, env=variables)
            connection = cellfeed.Connection(address, token=(keys / "tokens").read_text(), tls=keys / "tls.crt")
            assert_rows([whole(connection)[1]], anndata.read_h5ad(path).X)
        finally:
            server.terminate()
    assert server.returncode == 0
