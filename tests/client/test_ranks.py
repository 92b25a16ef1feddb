"""Ranks that would repeat or miss cells are refused, and jobs that only look like them are not."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset

import cellfeed
from cellfeed import RemoteDataset, Sequential, Shuffle
from tests.support import Server, eventually, fails, flat, indices, torchrun

EVERY_CELL = list(range(1003))


@pytest.fixture(autouse=True)
def own_job(monkeypatch):
    """The variables only name the job. Nothing dials them."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", uuid.uuid4().hex)
    monkeypatch.setenv("CELLFEED_RANK_WAIT", "0")


def stream(server, **options):
    return RemoteDataset(getattr(server, "address", server), **{"batch_size": 25, "layout": "dense", **options})


def pair(server, **options):
    return [stream(server, rank=rank, world_size=2, **options) for rank in (0, 1)]


def in_step(*loaders):
    return [row for step in zip(*loaders, strict=True) for batch in step for row in batch["index"].tolist()]


def one_by_one(*loaders):
    return [row for loader in loaders for row in flat(loader)]


def with_workers(cells, workers):
    return DataLoader(cells, batch_size=None, num_workers=workers)


@pytest.mark.parametrize(
    ("taken", "workers", "read"),
    [(1, 0, in_step), (1, 0, one_by_one), (1, 0, lambda a, b: one_by_one(b, a)), (5, 0, in_step), (1, 2, in_step)],
)
def test_a_peek_on_one_rank_is_refused(atlas, taken, workers, read):
    first, second = (with_workers(cells, workers) for cells in pair(atlas))
    list(islice(first, taken))
    with fails(r"(?s)rank 0 is on epoch 1.*batch_at.*ranks_disagree"):
        read(first, second)


@pytest.mark.parametrize("workers", [0, 2])
def test_peeks_that_leave_the_ranks_in_step_are_served(atlas, workers):
    ranks = [with_workers(cells, workers) for cells in pair(atlas)]
    for taken in (1, 3):
        for rank in ranks:
            list(islice(rank, taken))
        assert sorted(one_by_one(*ranks)) == EVERY_CELL
    next(iter(ranks[0]))
    for rank in ranks:
        rank.dataset.set_epoch(9)
    assert sorted(in_step(*ranks)) == EVERY_CELL


def test_a_peek_on_one_rank_does_no_harm_in_stored_order(atlas):
    first, second = pair(atlas, order=Sequential())
    next(iter(first))
    assert in_step(first, second) == EVERY_CELL


def test_a_state_that_one_rank_loads_is_refused(atlas):
    first, second = pair(atlas)
    first.load_state_dict(first.state_dict(steps_done=4))
    with fails("rank 0 is on epoch 0 from position 200"):
        one_by_one(first, second)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"seed \(1 and 0\)"),
        ({"order": Shuffle(8)}, "order"),
        ({"where": "depth > 500"}, "selected cells"),
        ({"batch_size": 1000}, r"batch_size \(1000 and 25\)"),
    ],
)
def test_ranks_with_other_options_are_refused(atlas, change, named):
    ranks = [stream(atlas, rank=0, world_size=2), stream(atlas, rank=1, world_size=2, **change)]
    with fails(f"(?s)ranks 1 and 0 differ in {named}.*ranks_disagree"):
        one_by_one(*ranks)


def test_ranks_with_no_job_name_are_compared_only_if_they_live_at_the_same_time(atlas, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR")
    for rank in (0, 1):
        flat(stream(atlas, rank=rank, world_size=7, seed=rank))
    with fails("differ in seed"):
        one_by_one(*(stream(atlas, rank=rank, world_size=7, seed=rank) for rank in (3, 4)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_was_made_only_for_its_genes_excuses_no_rank(atlas, workers):
    for rank in (0, 1):
        assert stream(atlas, rank=rank, world_size=2).genes
    ranks = [with_workers(stream(atlas, rank=rank, world_size=2, seed=rank), workers) for rank in (0, 1)]
    with fails("differ in seed"):
        one_by_one(*ranks)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_may_have_read_and_dropped_the_stream_that_another_is_on(atlas, workers):
    def read(rank, seed):
        return flat(with_workers(stream(atlas, rank=rank, world_size=2, seed=seed), workers))

    early, later = read(0, 1), iter(stream(atlas, rank=0, world_size=2, seed=2))
    head = flat(islice(later, 3))
    assert sorted(early + read(1, 1)) == sorted(head + flat(later) + read(1, 2)) == EVERY_CELL


def test_a_refused_job_runs_once_it_is_mended_or_allowed(atlas):
    with fails("seed"):
        one_by_one(*(stream(atlas, rank=rank, world_size=2, seed=rank) for rank in (0, 1)))
    assert sorted(row for rank in (1, 0) for row in flat(stream(atlas, rank=rank, world_size=2, seed=5))) == EVERY_CELL
    meant = [stream(atlas, rank=rank, world_size=2, seed=7 + rank, allow=["ranks_disagree"]) for rank in (0, 1)]
    assert len(one_by_one(*meant)) == 1003


def test_a_job_may_read_several_streams_in_any_order(atlas):
    train, val = pair(atlas, rows=range(800)), pair(atlas, rows=range(800, 1003), batch_size=60)
    for _ in range(2):
        assert sorted(one_by_one(train[0], val[1], val[0], train[1])) == EVERY_CELL


@pytest.mark.parametrize("other_seed", [0, 1])
@pytest.mark.parametrize("named_job", [True, False])
def test_two_jobs_of_one_name_are_served(atlas, monkeypatch, other_seed, named_job):
    if not named_job:
        monkeypatch.delenv("MASTER_ADDR")
    one, other = pair(atlas), pair(atlas, seed=other_seed)
    for rank in other:
        rank.set_epoch(3)
    for _ in range(2):
        a0, b1, a1, b0 = (flat(cells) for cells in (one[0], other[1], one[1], other[0]))
        assert sorted(a0 + a1) == sorted(b0 + b1) == EVERY_CELL


def test_a_job_that_is_started_again_is_served_whichever_rank_comes_first(atlas):
    killed = pair(atlas)
    in_step(*(islice(rank, 4) for rank in killed))
    state, rest = killed[0].state_dict(), []
    in_step(*killed)
    for rank in (1, 0):
        again = stream(atlas, rank=rank, world_size=2)
        again.load_state_dict(state)
        rest += flat(again)
    assert sorted(rest) == sorted(flat(stream(atlas))[200:])


def test_a_rank_may_run_many_epochs_ahead(atlas):
    fast, slow = pair(atlas, rows=range(120))
    epochs = [flat(slow)], [flat(fast) for _ in range(24)]
    epochs[0].extend(flat(slow) for _ in range(23))
    assert all(sorted(one + other) == list(range(120)) for one, other in zip(*epochs, strict=True))


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"},
        {"PMI_RANK": "0", "PMI_SIZE": "4"},
        {"PMIX_RANK": "1"},
        {"MV2_COMM_WORLD_RANK": "0", "MV2_COMM_WORLD_SIZE": "2"},
        {"JSM_NAMESPACE_RANK": "0", "JSM_NAMESPACE_SIZE": "6"},
    ],
)
def test_a_task_of_mpirun_needs_its_rank(atlas, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with fails(r"mpirun.*rank= and world_size="):
        flat(stream(atlas))
    assert sorted(one_by_one(*pair(atlas))) == EVERY_CELL


def test_the_only_task_of_mpirun_gets_every_cell(atlas, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    assert sorted(flat(stream(atlas))) == EVERY_CELL


@pytest.fixture
def detected(monkeypatch):
    """Makes a dataset that finds itself rank 0 of 2, and one that plays rank 1."""

    def make(server, **options):
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
        return stream(server, **options), stream(server, rank=1, world_size=2, **options)

    return make


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_that_no_other_rank_begins_is_refused(atlas, detected, workers):
    first, second = detected(atlas, order=Sequential())
    first = with_workers(first, workers)
    for _ in range(2):
        with fails(r"(?s)rank 0 of 2.*rank=0, world_size=1.*lone_rank"):
            flat(first)
        assert sorted(one_by_one(second, first)) == EVERY_CELL
    assert sorted(flat(stream(atlas, rank=0, world_size=1))) == EVERY_CELL
    assert len(flat(stream(atlas, allow=["lone_rank"]))) == 502


def test_a_pass_of_one_batch_needs_company_each_time_but_a_peek_at_it_uses_none_up(atlas, detected):
    first, second = detected(atlas, order=Sequential(), batch_size=600)
    for _ in range(2):
        seen = flat(second)
        next(iter(first))
        assert sorted(seen + flat(first)) == EVERY_CELL
    with fails("lone_rank"):
        flat(first)


def test_a_rank_waits_for_a_slow_one(atlas, detected, monkeypatch):
    monkeypatch.delenv("CELLFEED_RANK_WAIT")
    first, second = detected(atlas)
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(flat, first)
        eventually(lambda: first.stats()["batches"] == len(first))
        assert not early.done()
        assert sorted(flat(second) + early.result()) == EVERY_CELL


def test_a_server_that_restarts_or_a_replica_that_is_lost_proves_no_rank_alone(atlas, detected):
    with Server(atlas.folder) as server, Server(atlas.folder) as replica:
        first, second = detected([server.address, replica.address])
        for lost in ([server, replica], [replica]):
            seen, batches = flat(second), iter(first)
            seen += flat(islice(batches, 3))
            for one in lost:
                one.kill()
            if server in lost:
                server.start(), replica.start()
            assert sorted(seen + flat(batches)) == EVERY_CELL


def test_a_rank_with_a_server_of_its_own_is_not_alone(atlas, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with cellfeed.local(atlas.folder) as server:
        assert len(flat(stream(server))) == 502


JOB = """
import json, os, sys, torch.distributed as dist, cellfeed
dist.init_process_group("gloo")
rank, said = dist.get_rank(), {}

def attempt(name, address=sys.argv[1], **options):
    try:
        said[name] = sum(len(b["index"]) for b in cellfeed.RemoteDataset(address, batch_size=50, **options))
    except cellfeed.Error as error:
        said[name] = str(error)

def in_turn(action):
    for turn in (0, 1):
        if turn == rank:
            action()
        dist.barrier()

os.environ["CELLFEED_RANK_WAIT"] = "0"
in_turn(lambda: rank == 0 and attempt("alone", seed=5))
cellfeed.RemoteDataset(sys.argv[1], batch_size=50, seed=5, rank=0, world_size=1)
dist.barrier()
in_turn(lambda: attempt("seeds", seed=rank, rank=rank, world_size=2))
del os.environ["CELLFEED_RANK_WAIT"]
attempt("apart", sys.argv[2 + rank])
attempt("together", seed=9)
json.dump(said, open(f"{sys.argv[4]}/{rank}.json", "w"))
dist.barrier()
"""


def test_under_torchrun_only_wrong_passes_are_refused(atlas, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with Server(atlas.folder) as one, Server(atlas.folder) as other:
        torchrun(2, tmp_path / "job.py", atlas.address, one.address, other.address, tmp_path, forked=True)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert "lone_rank" in first["alone"] and "ranks_disagree" in second["seeds"]
    assert first["apart"] + second["apart"] == first["together"] + second["together"] == 1003


OWN_SERVERS = """
import json, os, sys, torch.distributed as dist, cellfeed
from torch.utils.data import DataLoader

def made(**options):
    return cellfeed.RemoteDataset(server.address, batch_size=50, layout="numpy", **options)

def attempt(name, loader, ranks=(0, 1)):
    dist.barrier()
    try:
        said[name] = [row for batch in loader for row in batch["index"].tolist()] if rank in ranks else None
    except cellfeed.Error as error:
        said[name] = str(error)
    dist.barrier()

def workers(cells, start):
    return DataLoader(cells, batch_size=None, num_workers=1, multiprocessing_context=start)

if __name__ == "__main__":
    data, folder, method = sys.argv[1:]
    rank, said = int(os.environ["RANK"]), {}
    dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2)
    with cellfeed.local(data) as server:
        os.environ["CELLFEED_RANK_WAIT"] = "60"
        train = made(seed=9)
        for name, loader in {"plain": train, "fork": workers(train, "fork"), "spawn": workers(train, "spawn")}.items():
            attempt(name, loader)
        attempt("named apart", made(seed=8, job=f"rank {rank}"))
        os.environ["CELLFEED_RANK_WAIT"] = "0"
        attempt("alone", train, [0])
        attempt("alone with workers", workers(made(seed=7), "fork") if rank == 0 else None, [0])
        for name, cells in {"seeds": made(seed=rank), "peek": made(seed=5)}.items():
            if name == "peek" and rank == 0:
                next(iter(cells))
            attempt(name + " first", cells, [1])
            attempt(name, workers(cells, "fork"), [0])
        dist.destroy_process_group()
        said["afterwards"] = [row for batch in made(seed=9) for row in batch["index"].tolist()]
    json.dump(said, open(f"{folder}/{rank}.json", "w"))
"""


@pytest.mark.parametrize("method", ["env://", "file://{}/store"])
def test_ranks_with_servers_of_their_own_check_each_other_through_torch(atlas, tmp_path, method):
    (tmp_path / "job.py").write_text(OWN_SERVERS)
    torchrun(2, tmp_path / "job.py", atlas.folder, tmp_path, method.format(tmp_path), forked=True)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for name in ("plain", "fork", "spawn", "named apart", "afterwards"):
        assert sorted(first[name] + second[name]) == EVERY_CELL, name
    assert "lone_rank" in first["alone"] and "lone_rank" in first["alone with workers"]
    assert "differ in seed" in first["seeds"]
    assert "rank 0 is on epoch 1 but rank 1 is on epoch 0" in first["peek"]
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_after_resuming_does_not_drop_the_epoch(atlas, workers):
    unbroken, resumed = stream(atlas), stream(atlas)
    state = unbroken.state_dict(steps_done=3)
    epochs, loader = [indices(unbroken) for _ in range(2)], with_workers(resumed, workers)
    resumed.load_state_dict(state)
    next(iter(loader))
    with fails(r"(?s)left after a peek.*set_epoch\(0\).*lost_epoch"):
        next(iter(loader))
    resumed.set_epoch(0)
    assert [indices(loader), indices(loader)] == [epochs[0][3:], epochs[1]]
    resumed.load_state_dict(state)
    assert indices(islice(loader, 10)) == epochs[0][3:13]
    assert indices(loader) == epochs[1]


def resumed_at(atlas, step, **loading):
    """A loader that resumes epoch 0, and the batches of an unbroken run's first three epochs."""
    unbroken, resumed = stream(atlas), stream(atlas)
    resumed.load_state_dict(unbroken.state_dict(steps_done=step))
    return DataLoader(resumed, batch_size=None, **loading), [indices(unbroken) for _ in range(3)]


@pytest.mark.parametrize(("step", "workers"), [(5, 0), (5, 2), (30, 0)])
def test_a_few_batches_after_resuming_do_not_drop_the_epoch(atlas, step, workers):
    loader, _ = resumed_at(atlas, step, num_workers=workers)
    list(islice(loader, 4))
    with fails(r"(?s)after a few batches.*set_epoch\(1\).*lost_epoch"):
        flat(loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("first", "later"), [(2, 7), (4, 4), (4, 9)])
def test_a_resumed_loop_of_so_many_steps_an_epoch_is_served(atlas, workers, first, later):
    loader, epochs = resumed_at(atlas, 5, num_workers=workers)
    taken = [indices(islice(loader, steps)) for steps in (first, later, later)]
    assert taken == [epochs[0][5 : 5 + first], epochs[1][:later], epochs[2][:later]]


def test_workers_that_make_the_whole_rest_ahead_do_not_hide_a_peek(atlas):
    loader, epochs = resumed_at(atlas, 35, num_workers=2, prefetch_factor=4)

    def peek(batches):
        next(batches)
        eventually(lambda: loader.dataset._position.account().passes[-1].past_a_peek)  # The last batch is made.

    peek(iter(loader))
    with fails("left after a peek"):
        flat(loader)
    loader.dataset.set_epoch(0)
    assert [indices(loader), indices(loader)] == [epochs[0][35:], epochs[1]]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("step", [35, 40])
def test_a_short_rest_that_is_read_whole_leads_to_the_next_epoch(atlas, step, persistent):
    loader, epochs = resumed_at(atlas, step, num_workers=2, prefetch_factor=4, persistent_workers=persistent)
    assert [indices(loader), indices(loader)] == [epochs[0][step:], epochs[1]]


class MakesItsOwn(IterableDataset):
    def __init__(self, make):
        self.make, self.epoch = make, 0

    def __iter__(self):
        return iter(self.make(self.epoch))


def two_epochs(make, **options):
    loader = DataLoader(MakesItsOwn(make), batch_size=None, multiprocessing_context="fork", **options)
    first, loader.dataset.epoch = flat(loader), 1
    return first, flat(loader)


@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (2, True)])
def test_a_dataset_that_a_worker_makes_anew_is_refused_when_it_would_repeat_an_epoch(atlas, workers, persistent):
    with fails(r"(?s)inside a DataLoader worker.*lost_epoch"):
        two_epochs(lambda _: stream(atlas, seed=40 + workers), num_workers=workers, persistent_workers=persistent)


def test_a_worker_may_make_a_dataset_whose_epochs_come_right(atlas):
    def told(epoch):
        cells = stream(atlas, seed=50)
        cells.set_epoch(epoch)
        return cells

    direct = stream(atlas, seed=50)
    assert two_epochs(told, num_workers=2) == (flat(direct), flat(direct))
    assert two_epochs(lambda _: stream(atlas, order=Sequential()), num_workers=1) == (EVERY_CELL, EVERY_CELL)
    first, second = two_epochs(lambda epoch: stream(atlas, seed=60 + epoch), num_workers=1)
    assert first != second and sorted(first) == sorted(second) == EVERY_CELL


def test_drop_last_must_leave_every_rank_a_batch(atlas):
    for use in (len, lambda cells: next(iter(cells))):
        with fails(r"drop_last leaves no batch.*each of 2 ranks"):
            use(stream(atlas, batch_size=600, drop_last=True, rank=0, world_size=2))
    cells = stream(atlas, batch_size=600, drop_last=True)
    assert len(flat(cells)) == 600
    cells.load_state_dict({**cells.state_dict(), "position": 900})
    assert [len(flat(cells)), len(flat(cells))] == [0, 600]
