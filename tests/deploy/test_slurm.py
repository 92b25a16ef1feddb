"""The Slurm script, run by bash with stand-ins for `srun`, and mostly for the server."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import namespaces
from tests.support import ROOT, eventually

SERVER = """#!/bin/bash
while [ "$1" != --cache-dir ]; do shift; done
mkdir "$2" && touch "$2/page"
echo $$ >server.pid
{first}
echo "listening on 0.0.0.0:4321"
exec sleep 100
"""
SRUN = """#!/bin/bash
printf '%s\\n' "$@" >srun.arguments
{then}
"""
KILL_SERVER = 'server=$(cat server.pid); kill -KILL "$server"; while kill -0 "$server" 2>/dev/null; do sleep 0.1; done'


def start_job(folder, server="", srun="", data="data", prefix=()):
    """With `server=None`, the server is the real one."""
    programs = {"srun": SRUN.format(then=srun)}
    if server is None:
        programs["hostname"] = "#!/bin/sh\necho 127.0.0.2"
    else:
        programs["cellfeed"] = SERVER.format(first=server)
    for name, text in programs.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "scratch").mkdir()
    env = {
        **os.environ,
        "PATH": f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(folder / "scratch"),
        "SLURM_CPUS_PER_TASK": "32",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
    }
    command = [*prefix, "bash", ROOT / "deploy/slurm/train.sbatch", data, "train.py", "two words"]
    return subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True)


def leftovers(folder):
    """The job's files, and whether its server still runs."""
    return list((folder / "scratch").iterdir()), psutil.pid_exists(int((folder / "server.pid").read_text()))


@pytest.mark.parametrize("server_dies", [False, True])
@pytest.mark.parametrize("status", [0, 3])
def test_a_job_ends_with_the_trainers_status_and_leaves_nothing(tmp_path, status, server_dies):
    with start_job(tmp_path, srun=f"{KILL_SERVER * server_dies}\nexit {status}") as job:
        assert job.wait() == status
    assert leftovers(tmp_path) == ([], False)
    arguments = (tmp_path / "srun.arguments").read_text().splitlines()
    assert arguments[:3] == ["--cpus-per-task", "32", "torchrun"]
    assert arguments[-3:] == ["train.py", f"{os.uname().nodename}:4321", "two words"]


def test_a_server_that_cannot_start_fails_the_job_and_leaves_nothing(tmp_path):
    with start_job(tmp_path, server="exit 2") as job:
        assert "ended before it listened" in job.stderr.read()
    assert job.returncode == 1 and not (tmp_path / "srun.arguments").exists()
    assert leftovers(tmp_path) == ([], False)


def test_a_cancelled_job_leaves_nothing(tmp_path):
    with start_job(tmp_path, srun="exec sleep 100") as job:
        eventually((tmp_path / "srun.arguments").exists)
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate()
    assert job.returncode == -signal.SIGTERM
    assert leftovers(tmp_path) == ([], False)


TRAINER = """
import os, shutil, sys, cellfeed
shutil.rmtree(next(os.scandir("scratch")).path + "/keys")  # Another node has no such files.
assert cellfeed.connect(sys.argv[1]).datasets()[0]["n_cells"] == 1003
os.environ.pop("CELLFEED_TLS")
try:
    cellfeed.connect(cellfeed.Connection(sys.argv[1], retry_for=0.2)).datasets()
except cellfeed.Error as error:
    print("in clear:", error, file=sys.stderr)
"""


@pytest.mark.skipif(not namespaces.available(), reason="the job's open address is tried only in a network namespace")
def test_a_script_that_takes_only_the_address_gets_tls_and_the_token(atlas, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    with namespaces.Network("node") as network:
        srun = 'exec python "${@: -3}"'
        with start_job(tmp_path, server=None, srun=srun, data=atlas.folder, prefix=network.on("node")) as job:
            said = job.stderr.read()
    assert job.returncode == 0 and "in clear: no answer" in said, said
    assert list((tmp_path / "scratch").iterdir()) == []
