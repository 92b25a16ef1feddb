import json
import multiprocessing
import sys
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import cellfeed
from cellfeed import RemoteDataset
from tests import forks
from tests.support import assert_rows, fails, flat, indices, torchrun


def dataset(atlas, **options):
    return RemoteDataset(atlas.address, batch_size=97, order=cellfeed.Shuffle(8, 128), **options)


@pytest.mark.parametrize(
    ("workers", "context", "persistent"),
    [
        (0, None, False),
        (1, "fork", False),
        (3, "fork", False),
        (3, "fork", True),
        (2, "spawn", False),
        (2, "spawn", True),
    ],
)
def test_a_dataloader_gives_the_batches_of_direct_iteration(atlas, workers, context, persistent):
    direct, cells = dataset(atlas), dataset(atlas, obs=["kind", "feed_name"])
    epochs = [indices(direct) for _ in range(3)]
    loader = DataLoader(
        cells, batch_size=None, num_workers=workers, multiprocessing_context=context, persistent_workers=persistent
    )
    torch.manual_seed(0)
    assert indices(islice(loader, 4)) == epochs[0][:4]
    torch.manual_seed(0)
    assert assert_rows(loader, atlas.cells.X) == epochs[1]
    assert len(loader) == len(epochs[1])
    if context != "spawn" or persistent:
        cells.set_epoch(0)
        assert indices(loader) == epochs[0]
        cells.load_state_dict(cells.state_dict(steps_done=5))
        assert indices(loader) == epochs[0][5:]
        assert indices(loader) == epochs[1]
        assert indices(cells) == epochs[2]


def test_workers_can_fork_again_and_again_beside_a_live_stream(atlas):
    live = iter(dataset(atlas, repeat=True))
    loader = DataLoader(dataset(atlas), batch_size=None, num_workers=2)
    for _ in range(8):
        assert_rows([next(live)], atlas.cells.X)
        assert sorted(flat(loader)) == list(range(atlas.n))


def test_the_parent_of_workers_cannot_guess_their_position(atlas):
    cells = dataset(atlas)
    next(iter(DataLoader(cells, batch_size=None, num_workers=1)))
    with pytest.raises(cellfeed.Error, match=r"steps_done=.*StatefulDataLoader"):
        cells.state_dict()
    assert cells.state_dict(steps_done=1)["position"] == 97


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloader_that_would_batch_again_is_refused(atlas, workers):
    with fails("batch_size=None"):
        next(iter(DataLoader(dataset(atlas, layout="dense"), num_workers=workers)))


def test_forked_ranks_do_not_share_their_epochs(atlas):
    cells, context = dataset(atlas), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        rank = context.Process(target=lambda: results.put(indices(DataLoader(cells, batch_size=None, num_workers=2))))
        rank.start()
        rank.join(60)
        assert rank.exitcode == 0
    assert results.get() == results.get() == indices(cells)


DDP = """
import json, sys, torch, torch.distributed as dist, cellfeed
if __name__ == "__main__":  # From Python 3.14, workers import this file.
    cells = cellfeed.RemoteDataset(sys.argv[1], batch_size=100, rows=range(1001), layout="dense")
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(300, 2), torch.nn.BatchNorm1d(2))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    epochs = []
    for loader in (cells, torch.utils.data.DataLoader(cells, batch_size=None, num_workers=2)):
        epochs.append([])
        for batch in loader:
            model(batch["X"]).square().mean().backward()
            epochs[-1].append(batch["index"].tolist())
    json.dump(epochs, open(f"{sys.argv[2]}/{dist.get_rank()}.json", "w"))
    dist.barrier()
    dist.destroy_process_group()
"""


def test_a_torchrun_job_with_an_awkward_cell_count_ends(atlas, tmp_path):
    (tmp_path / "job.py").write_text(DDP)
    torchrun(2, tmp_path / "job.py", atlas.address, tmp_path)
    for first, second in zip(*(json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)), strict=True):
        assert len(first) == len(second) == 6
        assert sorted(row for batch in first + second for row in batch) == list(range(1001))


@pytest.mark.parametrize("prefetch", [0, None])
def test_a_program_exits_with_a_pass_half_read(atlas, prefetch):
    program = f"""
import cellfeed
connection = cellfeed.Connection({atlas.address!r}, prefetch={prefetch})
batches = iter(cellfeed.RemoteDataset(connection, batch_size=8, layout="scipy", repeat=True))
print(len(next(batches)["index"]))
"""
    result = forks.run_forked(forks.CLIENT, [sys.executable, "-c", program], 60)
    assert (result.returncode, result.stdout) == (0, "8\n")
