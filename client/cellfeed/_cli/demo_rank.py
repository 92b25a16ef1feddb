"""One rank of the demo."""

import gc
import os
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

import cellfeed
from cellfeed._cli import report
from cellfeed_proto import waiting
from cellfeed_proto.scales import LINEAR


def train(address: str, label: str, epochs: int, most_steps: int) -> None:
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
    model, optimizer = torch.nn.parallel.DistributedDataParallel(network), torch.optim.Adam(network.parameters(), 1e-3)
    steps, lead = min(len(cells), most_steps), dist.get_rank() == 0
    for epoch in range(epochs):
        started, totals = time.perf_counter(), torch.zeros(2)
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
            seconds, stats = time.perf_counter() - started, cells.stats()
            rate, waited = totals[1] / seconds, stats["wait_seconds"] / seconds
            print(
                f"epoch {epoch}: loss {totals[0] / totals[1]:.4f}, {rate:,.0f} cells/s, {waited:.0%} waiting for data",
                flush=True,
            )


if __name__ == "__main__":
    address, label, epochs, steps, folder = sys.argv[1:]
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with waiting.waiting("waiting for the other rank"):
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=world)
    try:
        with waiting.command():
            train(address, label, int(epochs), int(steps))
    except cellfeed.Error as error:
        Path(folder, "error").write_text(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    with waiting.waiting("waiting for the other rank"):
        dist.barrier()
        dist.destroy_process_group()
    gc.freeze()  # For a quick exit.
