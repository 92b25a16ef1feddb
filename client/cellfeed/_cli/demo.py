"""`cellfeed demo`: a server and two DDP ranks that train a classifier."""

import gc
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import click

import cellfeed
from cellfeed import _terminal as terminal
from cellfeed._cli import report
from cellfeed._client import Client, connect
from cellfeed._local import local
from cellfeed_proto.errors import Error
from cellfeed_proto.scales import LINEAR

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
            "cellfeed._cli.demo",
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
        with terminal.waiting("loading torch"):  # Once the ranks have met in this file, they speak for themselves.
            while not os.path.exists(os.path.join(folder, "ranks")) and all(rank.poll() is None for rank in ranks):
                time.sleep(0.1)
        stack.enter_context(terminal.paused())
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        if any(codes):
            time.sleep(0.5)
            failure = os.path.join(folder, "error")
            raise Error(click.open_file(failure).read() if os.path.exists(failure) else "a trainer failed; see above")


def _generate(folder: str) -> None:
    command = [sys.executable, "-P", "-m", "cellfeed_server.synthetic", folder]
    with terminal.waiting("generating cells"):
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


def _train(address: str, label: str, epochs: int, most_steps: int) -> None:
    import torch
    import torch.distributed as dist

    about = cellfeed.connect(address).describe()
    if any(column["name"] == label and column["type"] != "labels" for column in about["columns"]):
        raise cellfeed.Error(f"column {label!r} holds numbers, not labels; name another with --label")
    scales = {kind for layer in about["layers"] if layer["name"] == "X" for kind in layer["scales"]}
    where = f"attr({label!r}) != None"
    if any(finding["code"] == "census_duplicates" for finding in about["findings"]):
        where += " and is_primary_data == True"
    cells = cellfeed.RemoteDataset(
        address,
        batch_size=min(max(about["n_cells"] // 16, 2), 256),
        obs=[label],
        where=where,
        preprocess=[cellfeed.Normalize(), cellfeed.Log1p()] if scales.issubset(LINEAR) else [],
        layout="dense",
    )
    torch.manual_seed(0)
    layers = torch.nn.Linear(len(cells.genes), 64), torch.nn.LayerNorm(64), torch.nn.ReLU()
    network = torch.nn.Sequential(*layers, torch.nn.Linear(64, len(cells.categories[label])))
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    steps = min(len(cells), most_steps)
    lead = dist.get_rank() == 0
    for epoch in range(epochs):
        started = time.perf_counter()
        totals = torch.zeros(2)
        with report.progress(f"epoch {epoch}", hidden=not lead) as advance:
            for step, batch in enumerate(islice(cells, steps), 1):
                loss = torch.nn.functional.cross_entropy(model(batch["X"].nan_to_num_()), batch["obs"][label])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                totals += torch.tensor([loss.item(), 1]) * len(batch["index"])
                advance(step, steps)
        dist.all_reduce(totals)
        if lead:
            seconds = time.perf_counter() - started
            stats = cells.stats()
            rate = totals[1] / seconds
            waited = stats["wait_seconds"] / seconds
            print(
                f"epoch {epoch}: loss {totals[0] / totals[1]:.4f}, {rate:,.0f} cells/s, {waited:.0%} waiting for data",
                flush=True,
            )


def _run_as_a_rank(address: str, label: str, epochs: str, steps: str, folder: str) -> None:
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    world = int(os.environ["WORLD_SIZE"])
    with terminal.waiting("waiting for the other rank"):
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=world)
    try:
        with terminal.command():
            _train(address, label, int(epochs), int(steps))
    except cellfeed.Error as error:
        Path(folder, "error").write_text(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    with terminal.waiting("waiting for the other rank"):
        dist.barrier()
        dist.destroy_process_group()
    gc.freeze()  # For a quick exit.


if __name__ == "__main__":
    _run_as_a_rank(*sys.argv[1:])
