"""Data, servers and independent readers that tests share."""

import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import cellfeed
from cellfeed._local import serve_arguments
from cellfeed._transport.numberings import forget
from tests import forks

ROOT = Path(__file__).parent.parent
PUBLIC = ROOT.parent / "shared" / "data"
# Formats whose libraries cannot be installed beside pandas 3, for `make test-newest`.
LAGGING = {"soma": "tiledbsoma", "cellarr": "cellarr"}
ABSENT = {word: library for word, library in LAGGING.items() if importlib.util.find_spec(library) is None}


def usable(names):
    """The names of formats, cases or tests, without those that name a format whose library is absent."""
    return [name for name in names if not any(word in name.lower() for word in ABSENT)]


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip(f"the public file {name} is not in ../shared/data")
    return PUBLIC / name


def counts(n, genes, seed=0, density=0.1):
    random = np.random.default_rng(seed)
    matrix = sparse.random(n, genes, density, "csr", np.float32, random)
    matrix.data = np.floor(random.pareto(1.2, matrix.nnz) + 1).clip(max=60_000).astype(np.float32)
    return matrix


def make_cells(n, /, genes=60, seed=0, density=0.1, prefix="c", **obs):
    import anndata
    import pandas as pd

    random = np.random.default_rng([seed, 1])
    names = [f"g{i:05}" for i in range(genes)] if isinstance(genes, int) else list(genes)
    columns = {
        "kind": pd.Categorical(random.choice(["T", "B", "NK"], n, p=[0.7, 0.2, 0.1])),
        "donor": pd.Categorical(random.choice([f"D{i}" for i in range(8)], n)),
        "depth": random.integers(0, 1000, n),
        "score": random.random(n).astype(np.float32),
        **obs,
    }
    frame = pd.DataFrame(columns, index=[f"{prefix}{seed}-{i}" for i in range(n)])
    return anndata.AnnData(counts(n, len(names), seed, density), obs=frame, var=pd.DataFrame(index=names))


def write_files(folder, sizes, compression=None, **options):
    """Writes one H5AD for each size, and returns their cells end to end."""
    import anndata

    Path(folder).mkdir(parents=True, exist_ok=True)
    parts = [make_cells(n, seed=seed, **options) for seed, n in enumerate(sizes)]
    for number, part in enumerate(parts):
        part.write_h5ad(Path(folder) / f"part{number}.h5ad", compression=compression)
    return anndata.concat(parts)


def dense(matrix):
    if hasattr(matrix, "to_dense"):
        return matrix.to_dense().numpy()
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in indices(batches) for row in batch]


def _same_arrays(one, other):
    """A quick proof that two CSR matrices are equal. Equal ones may still be stored differently."""
    if not one.format == other.format == "csr":
        return False
    return all(np.array_equal(getattr(one, part), getattr(other, part)) for part in ("indptr", "indices", "data"))


def assert_rows(batches, matrix):
    """Checks every batch against the source, and returns their row numbers."""
    seen = []
    for batch in batches:
        rows = np.asarray(batch["index"])
        if sparse.issparse(batch["X"]) and sparse.issparse(matrix):
            assert batch["X"].shape == (len(rows), matrix.shape[1])
            assert _same_arrays(batch["X"], expected := matrix[rows]) or (batch["X"] != expected).nnz == 0
        else:
            np.testing.assert_array_equal(dense(batch["X"]), dense(matrix[rows]))
        seen.append(rows.tolist())
    return seen


def whole(address, dataset=None, **options):
    """A dataset, and all of its cells in order as one batch."""
    options = {"layout": "scipy", "dtype": "stored", **options}
    cells = cellfeed.RemoteDataset(address, dataset, batch_size=1 << 20, order=cellfeed.Sequential(), **options)
    (batch,) = cells
    return cells, batch


def labels(cells, batch, column):
    return [None if code < 0 else cells.categories[column][code] for code in batch["obs"][column].tolist()]


@contextmanager
def told(*patterns):
    """The block gives one cellfeed warning for each pattern, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if warning.category is cellfeed.Warning]
    assert len(messages) == len(patterns), messages
    assert all(any(re.search(pattern, message) for message in messages) for pattern in patterns), messages


@contextmanager
def fails(match):
    """The block raises a `cellfeed.Error`, and then lets go of any DataLoader that it was reading.

    An error's frames form a cycle, and a loader that is collected in a cycle waits 5 s for each of its workers.
    """
    with pytest.raises(cellfeed.Error, match=match) as caught:
        yield
    traceback.clear_frames(caught.tb)


def run(*arguments, **options):
    """The `cellfeed` command. Any option of `subprocess.run`, such as `env`, gives it a new interpreter."""
    command = [sys.executable, "-m", "cellfeed", *map(str, arguments)]
    if options:
        return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    return forks.run_forked(forks.SERVER if {"serve", "inspect"} & set(command[3:4]) else forks.CLIENT, command, 200)


def torchrun(ranks, script, *arguments, forked=False, **options):
    """Each rank is a new interpreter, unless `forked` makes it a copy of the launcher, which has done its imports."""
    launcher = "from torch.distributed.run import main; main()"
    command = [sys.executable, "-c", launcher, "--nnodes=1", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    if forked:
        command += ["--run-path", "--start-method=fork"]
    result = forks.run_forked(forks.CLIENT, [*command, str(script), *map(str, arguments)], 220, **options)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def toml(datasets, server=None):
    """A config file's text."""

    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {value(inner)}" for key, inner in item.items()) + "}"
        return "[" + ", ".join(map(value, item)) + "]" if isinstance(item, list) else json.dumps(item, default=str)

    tables = {"server": server or {}, **{f"datasets.{json.dumps(name)}": entry for name, entry in datasets.items()}}
    lines = (f"[{name}]\n" + "".join(f"{k} = {value(v)}\n" for k, v in entry.items()) for name, entry in tables.items())
    return "version = 1\n" + "".join(lines)


class Server:
    """`cellfeed serve` in a process that a test may signal, kill and start again on the same port.

    The process is forked from a template. With an `env`, even an empty one, or a `prefix`, it is a new interpreter.
    """

    def __init__(self, *paths, datasets=None, env=None, prefix=(), **options):
        self._folder = tempfile.TemporaryDirectory(prefix="cellfeed-test-")
        self.config, self._log = Path(self._folder.name, "cellfeed.toml"), Path(self._folder.name, "log")
        if datasets is not None:
            self.config.write_text(toml(datasets))
            options["config"] = self.config
        self.paths, self.options = paths, {"listen": "127.0.0.1:0", "drain": 0, **options}
        self._env, self._prefix = {**os.environ, **(env or {})}, prefix
        self._popen = partial(forks.Forked, forks.SERVER) if env is None and not prefix else subprocess.Popen
        self.start()

    def start(self):
        with self._log.open("a") as log:
            arguments = serve_arguments(self.paths, {**self.options, "parent": os.getpid()})
            command = [*self._prefix, sys.executable, "-P", "-m", "cellfeed", "serve", *arguments]
            self.process = self._popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=self._env)
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log
        if self.options["listen"].endswith(":0"):
            forget(line.split()[-1])  # An earlier test's server may have had the port.
        self.address = self.options["listen"] = line.split()[-1]
        if "metrics" in self.options:
            self.metrics = self.process.stdout.readline().split()[-1]
        self.process.stdout.close()

    @property
    def log(self):
        return self._log.read_text()

    def counters(self, **connection):
        return cellfeed.connect(cellfeed.Connection(self.address, **connection)).status()["counters"]

    def reload(self, datasets=None):
        """Sends SIGHUP and waits for its effect. With `datasets`, those replace the config file's."""
        if datasets is not None:
            self.config.write_text(toml(datasets))
        before = self.log.count('"event": "reloaded"')
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.log.count('"event": "reloaded"') > before)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.kill()
        log = self.log
        self._folder.cleanup()
        assert "Traceback" not in log, log[-4000:]
