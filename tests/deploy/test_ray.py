import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import cellfeed
from tests import namespaces
from tests.support import ROOT, Server, indices


@pytest.mark.timeout(400)
@pytest.mark.skipif(
    not namespaces.available(), reason="Ray listens on every interface, so it runs in a network namespace"
)
def test_a_ray_train_job_is_exact_while_a_replica_is_killed(large, lab, tmp_path):
    # New network and process namespaces: Ray has only loopback, and none of its processes outlives the test.
    sealed = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        'ip link set lo up && "$@"',
        "sh",
    ]
    job = [
        Path(__file__).with_name("ray_job.py"),
        large.folder,
        tmp_path,
        ROOT / "examples/ray_train.py",
        lab.folder / "data",
    ]
    env = {**os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = subprocess.run([*sealed, sys.executable, *job], capture_output=True, text=True, env=env, timeout=380)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "epoch 2: loss" in result.stdout + result.stderr
    with Server(large.folder) as server:
        for rank in range(2):
            seen, reconnects = json.loads((tmp_path / f"{rank}.json").read_text())
            cells = cellfeed.RemoteDataset(
                server.address, batch_size=512, repeat=True, layer=None, rank=rank, world_size=2
            )
            assert seen == [[rows, large.X[rows].data.sum(dtype="f8")] for rows in indices(islice(cells, 200))]
            assert reconnects > 0
