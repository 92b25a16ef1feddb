"""Embeds every cell, on any number of ranks. If it is stopped, run it again, and it does only the rest.

torchrun --nproc-per-node 2 examples/embeddings.py HOST:PORT embedded
"""

import sys

import torch

import cellfeed

address, path = sys.argv[1:]
cells = cellfeed.RemoteDataset(address, batch_size=256, preprocess=[cellfeed.Log1p()])
weights = torch.randn(len(cells.genes), 16, generator=torch.Generator().manual_seed(0))  # Stands for a trained model.
cellfeed.predict(cells, lambda batch: {"embedding": batch["X"] @ weights}, path)
