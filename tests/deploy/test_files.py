"""The files in deploy/, checked by the programs that read them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from cellfeed_proto.files import CERTIFICATE, TOKENS
from cellfeed_server.config.settings import Config
from tests.network import certificates
from tests.support import ROOT, Server, eventually, free_port

DEPLOY = ROOT / "deploy"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def check(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_compose_accepts_its_file():
    env = {**os.environ, "CELLFEED_DATA": str(ROOT), "CELLFEED_HOST": "storage", "GRAFANA_PASSWORD": "p"}
    config = json.loads(
        check(program("docker-compose"), "config", "--format=json", cwd=DEPLOY / "compose", env=env).stdout
    )
    mounts = [
        mount["source"]
        for service in config["services"].values()
        for mount in service["volumes"]
        if mount["type"] == "bind"
    ]
    assert len(mounts) == 5 and all(map(os.path.exists, mounts))
    server = config["services"]["cellfeed"]
    assert "tmpfs" not in server and {mount["target"]: mount["type"] for mount in server["volumes"]}["/tmp"] == "volume"
    assert config["services"]["credentials"]["entrypoint"] == ["cellfeed", "credentials", "/keys", "storage"]
    assert {f"--token-file=/keys/{TOKENS}", f"--tls-cert=/keys/{CERTIFICATE}"} < set(server["command"])


def test_systemd_accepts_the_unit(tmp_path):
    unit = (
        (DEPLOY / "systemd/cellfeed.service").read_text().replace("/opt/cellfeed/bin", str(Path(sys.executable).parent))
    )
    (tmp_path / "cellfeed.service").write_text(unit)
    assert "cellfeed" not in check(program("systemd-analyze"), "verify", tmp_path / "cellfeed.service").stderr


def test_the_shell_scripts_pass_shellcheck():
    assert check(program("shellcheck"), DEPLOY / "slurm/train.sbatch", ROOT / ".ci/run").stdout == ""


def test_every_metric_on_the_dashboard_exists(atlas):
    panels = json.loads((DEPLOY / "compose/grafana/dashboard.json").read_text())["panels"]
    wanted = {
        name for panel in panels for target in panel["targets"] for name in re.findall(r"[a-z]+_\w+", target["expr"])
    }
    with Server(atlas.folder, metrics="0") as server:
        page = urllib.request.urlopen(f"http://{server.metrics}/metrics").read().decode()
    assert len(wanted) > 15 and wanted <= set(re.findall(r"^\w+", page, re.M))


def test_a_real_api_server_accepts_the_manifests(tmp_path):
    manifest, (store, peers, api) = DEPLOY / "kubernetes/cellfeed.yaml", (free_port() for _ in range(3))
    assert Config.model_validate(
        tomllib.loads(next(yaml.safe_load_all(manifest.read_text()))["data"]["cellfeed.toml"])
    ).datasets
    certificates(tmp_path)
    (tmp_path / "users").write_text("a-token,admin,1,system:masters\n")
    clients, key = f"http://127.0.0.1:{store}", tmp_path / "server.key"
    etcd = [
        program("etcd"),
        f"--data-dir={tmp_path}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
    ]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peers}"]
    server = [
        program("kube-apiserver"),
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        f"--secure-port={api}",
    ]
    server += [
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={tmp_path}/users",
    ]
    server += [
        f"--tls-cert-file={tmp_path}/server.pem",
        f"--tls-private-key-file={key}",
        "--service-account-issuer=test",
    ]
    server += [f"--service-account-key-file={tmp_path}/server.pem", f"--service-account-signing-key-file={key}"]
    kubectl = [program("kubectl"), f"--server=https://127.0.0.1:{api}", f"--certificate-authority={tmp_path}/ca.pem"]
    kubectl += ["--token=a-token", f"--cache-dir={tmp_path}/cache"]
    with ExitStack() as stack:
        for command in (etcd, server):
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        eventually(
            lambda: not subprocess.run([*kubectl, "get", "namespace", "default"], capture_output=True).returncode, 60
        )
        check(*kubectl, "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        check(*kubectl, "create", "secret", "generic", "cellfeed-tokens", f"--from-file=tokens={tmp_path}/users")
        check(*kubectl, "create", "secret", "tls", "cellfeed-tls", f"--cert={tmp_path}/server.pem", f"--key={key}")
        applied = check(*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "-f", manifest)
        assert applied.stdout.count("created") == 4
