import json
from itertools import islice
from pathlib import Path

import pytest

import cellfeed
from tests.support import assert_rows, indices, torchrun

pytestmark = pytest.mark.xdist_group("lightning")
JOB = Path(__file__).with_name("lightning_job.py")
# Each checkpoint, and the steps done before it. A whole epoch has 8 steps, and a limited one 5.
STOPS = {"module-11": 11, "module-16": 16, "module-endepoch=1": 16, "counted-endepoch=1": 16}
STOPS |= {f"{name}-{steps}": steps for name in ("limited", "bare", "endless") for steps in (7, 8, 10)}
STOPS |= {"limited-endepoch=1": 10, "bare-endepoch=1": 10}


@pytest.fixture(scope="module")
def folder(atlas, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    torchrun(2, JOB, atlas.address, folder, "unbroken", 2)
    return folder


def read(folder, stage, label, ranks):
    """The (epoch, cells) of each step over all ranks. Every validation must have seen each of its cells once."""
    seen, validated = zip(
        *(json.loads((folder / f"{stage}.{label}.{rank}.json").read_text()) for rank in range(ranks)), strict=True
    )
    assert validated[0]
    for parts in zip(*validated, strict=True):
        assert sorted(row for part in parts for row in part) == list(range(400, 491))
    return [(step[0][0], [row for _, rows in step for row in rows]) for step in zip(*seen, strict=True)]


def cells(steps):
    return [(epoch, row) for epoch, rows in steps for row in rows]


def test_a_resumed_run_sees_exactly_the_cells_of_an_unbroken_one(atlas, folder):
    whole = cells(read(folder, "unbroken", "module", 2))
    assert sorted(whole) == [(epoch, row) for epoch in range(4) for row in range(301)]
    assert [row for _, row in cells(read(folder, "unbroken", "endless", 2))] == [row for _, row in whole[:800]]
    for name in ("limited", "bare"):
        assert cells(read(folder, "unbroken", name, 2)) == [cell for i, cell in enumerate(whole) if i % 301 < 200]
    torchrun(2, JOB, atlas.address, folder, "resumed", 2, *STOPS)
    for label, done in STOPS.items():
        assert read(folder, "resumed", label, 2) == read(folder, "unbroken", label.split("-")[0], 2)[done:], label


@pytest.mark.parametrize("ranks", [3, 1])
def test_the_data_module_resumes_on_another_number_of_processes(atlas, folder, ranks):
    stops = {label: done for label, done in STOPS.items() if label.startswith("module")}
    torchrun(ranks, JOB, atlas.address, folder, f"on{ranks}", ranks, *stops)
    for label, done in stops.items():
        assert cells(read(folder, f"on{ranks}", label, ranks)) == cells(read(folder, "unbroken", "module", 2)[done:]), (
            label
        )


def test_shards_of_one_model_get_the_same_cells_and_its_copies_share_them_out(atlas, tmp_path):
    torchrun(4, JOB.with_name("model_parallel_job.py"), atlas.address, tmp_path)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert seen[0] == seen[1] and seen[2] == seen[3]
    for one in seen:
        assert sorted(one.pop("given train 0")) == list(range(101))
    stages = {"module train 2", "module val 2", "module test 0", "module predict 0", "bare train 0", "bare val 0"}
    assert stages < set(seen[0])
    for stage in seen[0]:
        assert sorted(seen[0][stage] + seen[2][stage]) == list(range(101)), stage


@pytest.mark.parametrize("repeat", [False, True])
def test_printing_a_data_module_moves_nothing(atlas, repeat):
    def module():
        return cellfeed.RemoteDataModule(atlas.address, batch_size=50, repeat=repeat, val={}, test={})

    unprinted, printed = module(), module()
    batches = iter(unprinted.train_dataloader())
    next(batches)
    for state in (printed.state_dict(), unprinted.state_dict()):
        printed.load_state_dict(state)
        assert "val: RemoteDataset 'atlas'" in str(printed) and "1,003 cells" in repr(printed)
        assert printed.state_dict() == state
    assert indices(islice(printed.train_dataloader(), 3)) == indices(islice(batches, 3))
    assert printed.streams["val"].state_dict() == unprinted.streams["val"].state_dict()


def test_a_device_with_no_sparse_tensors_is_given_dense_ones(atlas, monkeypatch):
    import torch

    monkeypatch.setattr("cellfeed._batch.layouts.DENSE_ONLY", ("cpu",))  # In place of Apple's GPU.
    module = cellfeed.RemoteDataModule(atlas.address, batch_size=50, layers=["spliced"], obs=["kind"])
    moved = module.transfer_batch_to_device(next(iter(module.streams["train"])), torch.device("cpu"), 0)
    assert moved["X"].layout == moved["layers"]["spliced"].layout == torch.strided
    assert_rows([moved], atlas.cells.X)
    with pytest.raises(cellfeed.Error, match=r"no sparse tensors.*layout='dense'"):
        cellfeed.RemoteDataset(atlas.address, batch_size=50, device="cpu")
