"""A model and a stream for the tests of results."""

import numpy as np

from cellfeed import (
    RemoteDataset,
)

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (60, 8)).astype(np.float32)  # So that sums are exact.
HALVES = {"train": 0.5, "val": 0.5}


def embed(batch):
    z = batch["X"] @ WEIGHTS
    return {"z": z, "first": z[:, 0], "call": np.where(z[:, 1] > 0, "up", "down")}


def stream(address, **options):
    return RemoteDataset(address, **{"batch_size": 700, "layout": "scipy", **options})


def never(batch):
    raise AssertionError("the function was called")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
