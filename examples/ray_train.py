"""Starts a replica on each node of a Ray cluster, and trains against them with Ray Train.

python examples/ray_train.py PATH RESULTS_FOLDER
"""

import os
import sys

import ray.train.torch
import torch

import cellfeed
from cellfeed.integrations.ray import serve


def train(config: dict) -> None:
    cells = cellfeed.RemoteDataset(
        config["address"],
        batch_size=128,
        obs=["cell_type"],
        preprocess=[cellfeed.Normalize(), cellfeed.Log1p()],
        layout="dense",
        device=ray.train.torch.get_device(),
    )
    model = ray.train.torch.prepare_model(torch.nn.Linear(len(cells.genes), len(cells.categories["cell_type"])))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(3):
        for batch in cells:
            loss = torch.nn.functional.cross_entropy(model(batch["X"]), batch["obs"]["cell_type"], ignore_index=-1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if ray.train.get_context().get_world_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    with serve(sys.argv[1]) as replicas:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"address": replicas.address},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=os.path.abspath(sys.argv[2])),
        ).fit()
