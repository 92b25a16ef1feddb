"""`cellfeed demo`: a server and two DDP ranks that train a classifier."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec

import click

from cellfeed._cli import report
from cellfeed._client import Client, connect
from cellfeed._local import local
from cellfeed_proto import waiting
from cellfeed_proto.errors import Error

RANKS = 2
_LIKELY = r"cell.?type|cluster|leiden|louvain|label|annot"


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--label", metavar="COLUMN", help="The column to predict. [default: one that looks like cell types]")
@click.option("--epochs", type=click.IntRange(1), default=5, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=200, show_default=True, help="The most steps in an epoch.")
def demo(paths: tuple[str, ...], label: str | None, epochs: int, steps: int) -> None:
    """Train on your files, or on generated ones, with a server and two trainers."""
    for module, extra in (("torch", "torch"), ("anndata", "server")):
        if find_spec(module) is None:
            raise Error(f"the demo needs {module}; install the extra: cellfeed[{extra}]")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="cellfeed-demo-"))
        if not paths:
            report.show("Generating a small atlas...")
            paths = (os.path.join(folder, "atlas"),)
            _generate(paths[0])
        server = stack.enter_context(local(*paths))
        client = connect(server.address)
        label = label or _pick_label(client)
        about = client.datasets()[0]
        report.show(f"Serving {about['n_cells']:,} cells and {about['n_genes']:,} genes on {server.address}.")
        report.show(f"Training {RANKS} DDP ranks to predict {label!r}.")
        command = [
            sys.executable,
            "-P",
            "-m",
            "cellfeed._cli.demo_rank",
            server.address,
            label,
            str(epochs),
            str(steps),
            folder,
        ]
        ranks = []
        for rank in range(RANKS):
            env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
            if rank:
                env["TERM"] = "dumb"  # Only the first rank draws on the terminal.
            if sys.platform == "linux":
                env["GLOO_SOCKET_IFNAME"] = "lo"
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env)))
            stack.callback(ranks[-1].kill)
        with waiting.waiting("loading torch"):  # Once the ranks have met in this file, they speak for themselves.
            while not os.path.exists(os.path.join(folder, "ranks")) and all(rank.poll() is None for rank in ranks):
                time.sleep(0.1)
        stack.enter_context(waiting.paused())
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        if any(codes):
            time.sleep(0.5)
            failure = os.path.join(folder, "error")
            raise Error(click.open_file(failure).read() if os.path.exists(failure) else "a trainer failed; see above")


def _generate(folder: str) -> None:
    command = [sys.executable, "-P", "-m", "cellfeed_server.synthetic", folder]
    with waiting.waiting("generating cells"):
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise Error(f"cannot generate the atlas in {folder} ({cause}); check TMPDIR, or give your own files")


def _pick_label(client: Client) -> str:
    names = [column["name"] for column in client.describe()["columns"] if column["type"] == "labels"]
    names.sort(key=lambda name: (not re.fullmatch(r"(?i)cell.?type", name), not re.search(_LIKELY, name, re.I)))
    for name in names:
        values = client.obs(columns=[name])[name].drop_null()
        if 2 <= len(values.unique()) <= min(1000, len(values) // 2):
            return name
    raise Error("no obs column looks like labels to predict; name one with --label, or see `cellfeed inspect`")
