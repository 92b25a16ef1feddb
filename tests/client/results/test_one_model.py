"""A folder of results belongs to one model."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch

from cellfeed import (
    predict,
)
from tests.client.results.support import contents, stream
from tests.support import fails


class Projecting(torch.nn.Module):
    """Its head is never used, and is drawn anew each time."""

    def __init__(self, seed, head=None):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(60, 8, generator=torch.Generator().manual_seed(seed)))
        self.head = head or torch.nn.Linear(8, 2)
        self.calls = []

    def forward(self, batch):
        self.calls.append(len(batch["index"]))
        return {"z": torch.from_numpy(batch["X"].toarray()) @ self.weights}


def through_a_comprehension(batch):
    return {name: GLOBAL.model(batch)[name] for name in ["z"]}


def as_a_global(model):
    GLOBAL.model = model
    return through_a_comprehension


class CallingAGlobal:
    def __call__(self, batch):
        return GLOBAL.model(batch)


GLOBAL = ModuleType("train")
WAYS_TO_HOLD = {
    "itself": lambda model: model,
    "method": lambda model: model.forward,
    "closure": lambda model: torch.inference_mode()(lambda batch: model(batch)),
    "default": lambda model: lambda batch, models=(model,): models[0](batch),
    "partial": lambda model: partial(Projecting.forward, model),
    "global": as_a_global,
    "object": lambda model: as_a_global(model) and CallingAGlobal(),
}


@pytest.mark.parametrize("way", WAYS_TO_HOLD)
def test_a_retrained_model_is_refused_and_the_same_one_runs_only_what_is_missing(made, tmp_path, way):
    hold = WAYS_TO_HOLD[way]
    first = Projecting(0)
    assert not predict(stream(made.address, rank=0, world_size=2), hold(first), tmp_path)
    for is_finished in (False, True):
        before = contents(tmp_path)
        with fails("a model with other weights"):
            predict(stream(made.address), hold(Projecting(1)), tmp_path)
        assert contents(tmp_path) == before
        assert predict(stream(made.address), hold(again := Projecting(0, first.head)), tmp_path)
        assert sum(again.calls) == (0 if is_finished else 13_005 - sum(first.calls))
    expected = made.cells.X @ first.weights.detach().numpy()
    np.testing.assert_allclose(np.stack(pd.read_parquet(tmp_path)["z"]), expected, atol=1e-3)


@pytest.mark.parametrize(
    "form",
    [lambda z: z, lambda z: z.argmax(1), lambda z: z + torch.randn(z.shape)],
    ids=["floats", "labels", "sampled"],
)
def test_an_unused_head_may_be_drawn_anew_and_the_rest_may_not(made, tmp_path, form):
    def function(model):
        return lambda batch: {"z": form(model(batch)["z"])}

    predict(stream(made.address, rank=0, world_size=2), function(Projecting(0)), tmp_path)
    with fails("seed any that are drawn at random"):
        predict(stream(made.address), function(Projecting(1)), tmp_path)
    assert predict(stream(made.address, batch_size=33), function(Projecting(0)), tmp_path)


def test_a_new_head_on_the_same_encoder_is_refused_and_so_are_new_weights_with_the_same_labels(made, tmp_path):
    def with_head(model):
        return lambda batch: {"score": model.head(model(batch)["z"])}

    def one_label(model):
        return lambda batch: {"is_a_number": model(batch)["z"][:, 0].isfinite()}

    for name, function, seed in (("head", with_head, 0), ("labels", one_label, 1)):
        predict(stream(made.address), function(Projecting(0)), tmp_path / name)
        with fails("a model with other weights"):
            predict(stream(made.address), function(Projecting(seed)), tmp_path / name)


def test_one_process_of_a_group_checks_its_own_weights_and_no_shard_makes_a_call_more(made, tmp_path):
    program = """
import cellfeed, sys, torch
address, path = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{path}/group", rank=int(input()), world_size=2)
cells = cellfeed.RemoteDataset(address, batch_size=500, layout="dense", rank=0, world_size=1)
def attempt():
    model, calls = torch.nn.Linear(60, 2), []
    try:
        cellfeed.predict(cells, lambda batch: calls.append(1) or {"z": model(batch["X"])}, f"{path}/out")
        print(len(calls))
    except cellfeed.Error:
        print("refused after", len(calls))
for turn in (0, 1, 0):
    if turn == torch.distributed.get_rank():
        attempt()
    torch.distributed.barrier()
"""
    command = [sys.executable, "-c", program, made.address, tmp_path]

    def output(rank):
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.check_output(command, input=str(rank), text=True, timeout=100, env=env).splitlines()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(output, (0, 1))
    assert first[-2:] == ["27", "refused after 0"] and second[-1] == "0"


def test_a_rank_with_other_weights_writes_nothing_though_it_began_first(made, tmp_path):
    mine = Projecting(1)

    def overtaken(batch):
        if not mine.calls:
            predict(stream(made.address, rank=0, world_size=2), Projecting(0), tmp_path)
        return mine(batch)

    with fails("the same weights on every rank"):
        predict(stream(made.address, rank=1, world_size=2), overtaken, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("part*")) == ["part-000000.parquet", "part-000002.parquet"]
