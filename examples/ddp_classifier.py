"""A cell-type classifier on any number of ranks, which resumes from its checkpoint on any other number.

torchrun --nproc-per-node 2 examples/ddp_classifier.py HOST:PORT checkpoint.pt
"""

import os
import sys

import torch
import torch.distributed as dist

import cellfeed

address, checkpoint = sys.argv[1:]
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
steps = [cellfeed.Normalize(), cellfeed.Log1p()]
cells = cellfeed.RemoteDataset(
    address, batch_size=128, obs=["cell_type"], preprocess=steps, layout="dense", device=device
)
model = torch.nn.Linear(len(cells.genes), len(cells.categories["cell_type"]), device=device)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
parts, first_epoch = {"model": model, "optimizer": optimizer, "cells": cells}, 0

if os.path.exists(checkpoint):
    saved = torch.load(checkpoint, map_location=device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    first_epoch = saved["epoch"]

for epoch in range(first_epoch, 3):
    cells.set_epoch(epoch)
    for step, batch in enumerate(cells):
        loss = torch.nn.functional.cross_entropy(model(batch["X"]), batch["obs"]["cell_type"], ignore_index=-1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}", flush=True)
            torch.save(
                {"epoch": epoch, **{name: part.state_dict() for name, part in parts.items()}}, f"{checkpoint}.new"
            )
            os.replace(f"{checkpoint}.new", checkpoint)
dist.barrier()
dist.destroy_process_group()
