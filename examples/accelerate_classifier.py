"""Hugging Face Accelerate. The dataset shards itself, so it is not passed to `prepare`, which would shard it again.

accelerate launch examples/accelerate_classifier.py HOST:PORT STATE_FOLDER
"""

import os
import sys

import torch
from accelerate import Accelerator

import cellfeed

address, folder = sys.argv[1:]
accelerator = Accelerator()
cells = cellfeed.RemoteDataset(
    address,
    batch_size=128,
    obs=["cell_type"],
    preprocess=[cellfeed.Normalize(), cellfeed.Log1p()],
    layout="dense",
    device=accelerator.device,
    rank=accelerator.process_index,
    world_size=accelerator.num_processes,
)
model = torch.nn.Linear(len(cells.genes), len(cells.categories["cell_type"]))
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 3e-3))
accelerator.register_for_checkpointing(cells)
if os.path.exists(folder):
    accelerator.load_state(folder)

for _ in range(3):
    visits = torch.zeros(cells.n_cells, device=accelerator.device)
    for batch in cells:
        loss = torch.nn.functional.cross_entropy(model(batch["X"]), batch["obs"]["cell_type"], ignore_index=-1)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        visits[batch["index"]] += 1
    once = int((accelerator.reduce(visits, "sum") == 1).sum())
    accelerator.print(f"epoch {cells.state_dict()['epoch']}: loss {loss.item():.3f}, {once} cells seen once")
accelerator.save_state(folder)
accelerator.wait_for_everyone()
accelerator.end_training()
