"""Embeds every cell, on any number of ranks, into one array in the dataset's own order.

torchrun --nproc-per-node 2 examples/embeddings.py HOST:PORT embeddings.npy
"""

import sys

import numpy as np
import torch
import torch.distributed as dist

import cellfeed

address, path = sys.argv[1:]
dist.init_process_group("gloo")
cells = cellfeed.RemoteDataset(address, batch_size=256, order=cellfeed.Sequential(), preprocess=[cellfeed.Log1p()])
weights = torch.randn(len(cells.genes), 16, generator=torch.Generator().manual_seed(0))  # Stands for a trained model.

if dist.get_rank() == 0:
    np.lib.format.open_memmap(path, "w+", np.float32, (cells.n_cells, 16)).flush()
dist.barrier()
embeddings = np.load(path, mmap_mode="r+")
for batch in cells:
    embeddings[batch["index"].numpy()] = (batch["X"] @ weights).numpy()
embeddings.flush()
dist.barrier()
dist.destroy_process_group()
