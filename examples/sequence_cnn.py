"""A convolutional network on an HDF5 table of `sequence`, `chrom` and `target`, with one chromosome held out.

python examples/sequence_cnn.py HOST:PORT
"""

import sys

import torch
from torch import nn

import cellfeed


def stream(part: str, offset: str, **options: object) -> cellfeed.RemoteDataset:
    split = cellfeed.Split(part, {"val": ["chr2"], "train": "rest"}, by="chrom")
    encode = [cellfeed.OneHot("sequence", 249, offset=offset)]
    return cellfeed.RemoteDataset(
        sys.argv[1], batch_size=64, layer=None, obs=["target"], split=split, preprocess=encode, **options
    )


def error(batch: dict) -> torch.Tensor:
    return (model(batch["one_hot"].transpose(1, 2))[:, 0] - batch["obs"]["target"]).square()


train, val = stream("train", "random", drop_last=True), stream("val", "center", order=cellfeed.Sequential())
model = nn.Sequential(nn.Conv1d(4, 16, 7), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)

for epoch in range(3):
    for batch in train:
        optimizer.zero_grad()
        error(batch).mean().backward()
        optimizer.step()
    with torch.no_grad():
        print(f"epoch {epoch}: loss {torch.cat([error(batch) for batch in val]).mean():.5f}")
