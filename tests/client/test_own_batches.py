"""Batches(sampler), take and Map."""

import json
import os
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import cellfeed
from cellfeed import Batches, Connection, Controls, GeneTokens, Grouped, Map, Normalize, RemoteDataset, Shuffle, Split
from tests.support import Server, assert_rows, dense, eventually, fails, indices, write_files

VOCAB = [f"g{i:05}" for i in range(300)]
lists = st.lists(st.lists(st.integers(0, 1_002), max_size=40), min_size=4, max_size=30)


def listed(atlas, sampler, sharded=False, address=None, **options):
    order = Batches(sampler, sharded)
    return RemoteDataset(address or atlas.address, order=order, **{"layout": "scipy", **options})


def forking_loader(dataset, workers, **options):
    """For samplers that hold a generator, Python's or torch's. Those reach only a forked worker."""
    context = "fork" if workers else None
    return DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context, **options)


def with_seeds(batch, seeds):
    return {**batch, "seeds": seeds}


class ByEpoch:
    def __init__(self, count=12, seed=0):
        self.count, self.seed, self.epoch = count, seed, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        random = np.random.default_rng([self.seed, self.epoch])
        return (random.integers(0, 1_003, random.integers(1, 30)) for _ in range(self.count))

    def of(self, epoch):
        twin = ByEpoch(self.count, self.seed)
        twin.set_epoch(epoch)
        return [rows.tolist() for rows in twin]


def comparable(batch):
    return batch["index"].tolist(), batch["gene_ids"].tolist(), batch["seeds"].tolist()


@settings(max_examples=15)
@given(lists, st.integers(1, 4), st.integers(1, 3), st.sampled_from([0, 1, None]), st.data())
def test_ranks_and_a_resume_on_other_ranks_give_the_lone_runs_batches(atlas, batches, world, then, prefetch, data):
    steps = [GeneTokens(VOCAB, max_length=9, keep="random"), Map(with_seeds)]
    options = {"address": Connection(atlas.address, prefetch=prefetch), "preprocess": steps, "allow_empty": True}
    alone = list(map(comparable, listed(atlas, batches, **options)))
    assert [rows for rows, _, _ in alone] == batches
    done = data.draw(st.integers(0, len(batches) // world - 1))
    ranks = [listed(atlas, batches, rank=rank, world_size=world, **options) for rank in range(world)]
    seen = [list(map(comparable, islice(rank, done))) for rank in ranks]
    assert [batch for step in zip(*seen, strict=True) for batch in step] == alone[: done * world]
    states = [json.dumps(rank.state_dict()) for rank in ranks]
    assert len(set(states)) == 1
    rest = []
    for rank in range(then):
        resumed = listed(atlas, batches, rank=rank, world_size=then, **options)
        resumed.load_state_dict(json.loads(states[0]))
        rest.append(list(map(comparable, resumed)))
    in_order = [batch for step in zip(*rest, strict=True) for batch in step]
    assert in_order[: len(alone) - done * world] == alone[done * world :]
    assert not any(rows for rows, _, _ in in_order[len(alone) - done * world :])


@pytest.mark.parametrize("layout", ["csr", "coo", "dense", "scipy", "numpy"])
def test_lists_of_any_kind_give_their_cells_in_every_layout(atlas, layout):
    sampler = [[5, 1_002, 5], np.array([402], np.uint16), torch.tensor([7, 3]), range(390, 420), (), (9,)]
    options = {"obs": ["feed_name", "age"], "obsm": ["pca"], "layers": ["spliced"], "allow": ["missing_numbers"]}
    dataset = listed(atlas, sampler, layout=layout, **options)
    batches = [*dataset, dataset.take([8, 8, 2])]
    assert assert_rows(batches, atlas.cells.X) == [*(list(map(int, rows)) for rows in sampler), [8, 8, 2]]
    for batch in batches:
        cells = atlas.cells.obs_names[np.asarray(batch["index"])]
        assert batch["obs"]["feed_name"] == cells.tolist()
        np.testing.assert_array_equal(dense(batch["obsm"]["pca"]), atlas.cells.obsm["pca"][np.asarray(batch["index"])])


def test_a_sampler_that_copies_a_shuffle_gets_its_random_choices_too(atlas):
    steps = [GeneTokens(VOCAB, max_length=9, keep="random", bins=5), Map(with_seeds)]
    shuffled = list(RemoteDataset(atlas.address, batch_size=100, layout="scipy", preprocess=steps, seed=3))
    copied = listed(atlas, indices(shuffled), preprocess=steps, seed=3)
    assert list(map(comparable, copied)) == list(map(comparable, shuffled))
    assert not {seed for batch in shuffled for seed in batch["seeds"]} & set(next(iter(copied))["seeds"])


def test_a_row_outside_the_selection_is_refused_in_its_own_turn(atlas):
    split = Split("train", {"val": ["D3"], "train": "rest"}, by="donor")
    held_out, kept = (np.flatnonzero((atlas.cells.obs["donor"] == "D3") == is_held) for is_held in (True, False))
    for row in (held_out[0], -1, 1_003, 2**32 + kept[0]):
        dataset = listed(atlas, [kept[:5], kept[5:9], [kept[0], row], kept[:2]], split=split)
        batches = iter(dataset)
        assert indices([next(batches), next(batches)]) == [kept[:5].tolist(), kept[5:9].tolist()]
        with fails(f"row {row} is not among its {len(kept)} selected cells"):
            next(batches)
        with fails(f"row {row} is not among"):
            dataset.take([row])
        assert_rows([dataset.take(kept[:3])], atlas.cells.X)


@pytest.mark.parametrize(("batch", "remedy"), [(3, "BatchSampler"), ([0.5], "whole numbers"), ([True], "flatnonzero")])
def test_what_is_no_list_of_rows_is_named(atlas, batch, remedy):
    with fails(f"the sampler's batch 1 is .*{remedy}"):
        list(listed(atlas, [[1], batch]))


@pytest.mark.parametrize(("prefetch", "ahead"), [(0, 0), (1, 1), (3, 3), (None, 16)])
def test_the_sampler_is_asked_only_so_far_ahead_and_in_the_trainers_thread(atlas, prefetch, ahead):
    asked = []

    def sampler():
        for number in range(40):
            asked.append(threading.get_ident())
            yield [number]

    dataset = listed(atlas, sampler(), address=Connection(atlas.address, prefetch=prefetch))
    leads = [len(asked) - taken for taken, _ in enumerate(dataset, 1)]
    assert len(leads) == 40 and max(leads) == ahead and set(asked) == {threading.get_ident()}
    with pytest.raises(TypeError, match="sampler has none"):
        len(dataset)
    with fails("a generator is used up by one pass"):
        list(dataset)


def test_epochs_and_a_resume_that_fetches_nothing_twice(atlas):
    sampler = ByEpoch()
    dataset = listed(atlas, sampler)
    assert len(dataset) == 12 and indices(dataset) == sampler.of(0)
    at_the_end = dataset.state_dict()
    assert indices(islice(dataset, 5)) == sampler.of(1)[:5]
    with Server(atlas.folder) as server:
        resumed = listed(atlas, ByEpoch(), address=server.address)
        resumed.load_state_dict(dataset.state_dict())
        assert resumed.state_dict() == dataset.state_dict() and resumed.steps_left == 7
        assert indices(resumed) == sampler.of(1)[5:]
        assert eventually(lambda: server.counters()["sent_cells"] == sum(map(len, sampler.of(1)[5:])))
        assert indices(resumed) == sampler.of(2)
        resumed.load_state_dict(at_the_end)
        assert indices(resumed) == sampler.of(1)
    changed = listed(atlas, ByEpoch(seed=1))
    changed.load_state_dict(dataset.state_dict())
    with fails(r"(?s)first 5 batches are not those of the saved state.*changed_sampler"):
        next(iter(changed))


def test_ranks_get_equal_steps_or_a_refusal(atlas):
    five = [[row] for row in range(5)]
    for sampler in (lambda: five, lambda: iter(five)):
        for rank in (0, 1):
            with fails("5 batches cannot give each of 2 ranks the same number"):
                list(listed(atlas, sampler(), rank=rank, world_size=2))
            assert indices(listed(atlas, sampler(), rank=rank, world_size=2, drop_last=True)) == five[rank:4:2]
        assert indices(listed(atlas, sampler(), rank=1, world_size=2, allow_empty=True)) == [[1], [3], []]
    with fails("sharded sampler with no length"):
        list(listed(atlas, iter(five), sharded=True, rank=0, world_size=2))


@pytest.mark.parametrize("samplers", [(ByEpoch(seed=0), ByEpoch(seed=1), False), (ByEpoch(40), ByEpoch(30), True)])
def test_ranks_whose_samplers_disagree_are_refused(atlas, monkeypatch, samplers):
    monkeypatch.setenv("CELLFEED_RANK_WAIT", "0.3")
    *own, sharded = samplers
    ranks = [listed(atlas, own[rank], sharded, rank=rank, world_size=2, job=f"own {sharded}") for rank in (0, 1)]
    with fails("samplers of ranks . and . give other batches"):
        list(zip(*ranks, strict=False))


def test_a_sharded_torch_sampler_is_told_its_epoch(atlas):
    def sampler(rank):
        return BatchSampler(DistributedSampler(range(1_000), 2, rank), 100, False)

    ranks = [listed(atlas, sampler(rank), True, rank=rank, world_size=2) for rank in (0, 1)]
    epochs = [[indices(step) for step in zip(*ranks, strict=True)] for _ in range(2)]
    assert epochs[0] != epochs[1] and all(sorted(np.ravel(epoch)) == list(range(1_000)) for epoch in epochs)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_what_one_process_would(atlas, persistent):
    def seeded():
        return BatchSampler(RandomSampler(range(1_003), generator=torch.Generator().manual_seed(1)), 100, False)

    def epochs(sampler):
        loader = forking_loader(listed(atlas, sampler), 2, persistent_workers=persistent)
        return [indices(loader) for _ in range(3)]

    assert epochs(ByEpoch()) == [ByEpoch().of(epoch) for epoch in range(3)]
    alone = seeded()
    assert epochs(seeded()) == [list(alone) for _ in range(3)]
    unseeded = epochs(BatchSampler(RandomSampler(range(1_003)), 100, False))
    assert unseeded[0] != unseeded[1] and all(sorted(np.concatenate(one)) == list(range(1_003)) for one in unseeded)


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().integers(0, 1_000, (10, 5)))


def test_workers_whose_samplers_disagree_are_refused_and_a_state_of_workers_resumes(atlas):
    with fails("workers have copies of the sampler that give other batches"):
        list(DataLoader(listed(atlas, Unseeded()), batch_size=None, num_workers=2))
    dataset = listed(atlas, ByEpoch())
    assert len(list(islice(DataLoader(dataset, batch_size=None, num_workers=2), 5))) == 5
    for seed in (0, 1):
        resumed = listed(atlas, ByEpoch(seed=seed))
        resumed.load_state_dict(dataset.state_dict(steps_done=5))
        loader = DataLoader(resumed, batch_size=None, num_workers=3)
        if seed:
            with fails("not those of the saved state"):
                list(loader)
        else:
            assert indices(loader) == ByEpoch().of(0)[5:]


@pytest.mark.parametrize("done", [2, 7, 60])
def test_a_state_of_workers_is_checked_up_to_its_last_batch(atlas, done):
    lists = [[row] for row in range(100)]
    dataset = listed(atlas, lists)
    batches = iter(forking_loader(dataset, 3))
    assert indices(islice(batches, done)) == lists[:done]
    state = dataset.state_dict(steps_done=done)
    later = listed(atlas, [*lists[:done], [500], *lists[done + 1 :]])
    later.load_state_dict(state)
    assert indices(islice(later, 1)) == [[500]]
    changed = listed(atlas, [*lists[: done - 1], [500], *lists[done:]])
    changed.load_state_dict(state)
    with fails(f"first {done} batches are not those of the saved state"):
        next(iter(changed))


def test_replicas_a_restart_and_growth_change_no_batch(tmp_path):
    cells = write_files(tmp_path, [3_000, 3_000])
    sampler = np.random.default_rng(0).integers(0, 6_000, (60, 200))
    with Server(tmp_path) as one, Server(tmp_path) as other:
        dataset = RemoteDataset([one.address, other.address], order=Batches(sampler), layout="scipy")
        batches = iter(dataset)
        seen = assert_rows(islice(batches, 20), cells.X)
        assert all(eventually(lambda server=server: server.counters()["sent_cells"]) for server in (one, other))
        assert_rows([dataset.take(sampler[0])], cells.X)
        one.kill()
        seen += assert_rows(islice(batches, 20), cells.X)
        write_files(tmp_path / "a first", [50], prefix="new", density=0.3)
        other.reload()
        seen += assert_rows(batches, cells.X)
        assert seen == sampler.tolist()
        assert_rows([dataset.take(sampler[1])], cells.X)


def test_take_moves_nothing_serves_many_threads_and_closes_its_call(atlas):
    with Server(atlas.folder) as server:
        dataset = RemoteDataset(server.address, batch_size=100, layout="scipy")
        state = dataset.state_dict()
        asked = np.random.default_rng(0).integers(0, 1_003, (300, 20))
        with ThreadPoolExecutor(30) as pool:
            assert assert_rows(pool.map(dataset.take, asked), atlas.cells.X) == asked.tolist()
        assert dataset.state_dict() == state and dataset.take([])["X"].shape == (0, 300)
        eventually(lambda: server.counters()["streams"] == 0)
        assert_rows([dataset.take([4])], atlas.cells.X)
        if (child := os.fork()) == 0:
            os._exit(dataset.take([6])["index"].tolist() != [6])
        assert os.waitpid(child, 0)[1] == 0


def test_take_gives_each_cell_a_control_of_its_own_kind(atlas):
    obs = atlas.cells.obs
    order = Grouped("kind", 4, Controls("treatment == 'control'", "kind"))
    rows = np.flatnonzero(obs["treatment"] != "control")[:51]
    batch = RemoteDataset(atlas.address, batch_size=8, order=order, where="treatment != 'control'").take(rows)
    (controls,) = assert_rows([batch["controls"]], atlas.cells.X)
    assert obs["kind"].iloc[controls].tolist() == obs["kind"].iloc[rows].tolist() and len(set(controls)) > 20
    assert set(obs["treatment"].iloc[controls]) == {"control"} and not batch["resampled"].any()


def test_lists_in_blocks_read_no_more_than_a_shuffle(large):
    read = []
    for own in (False, True):
        with Server(large.folder, memory="8MiB", scratch_size=0) as server:
            blocks = np.random.default_rng(0).permutation(np.arange(large.n).reshape(-1, 64)).reshape(-1, 320)
            order = Batches(blocks) if own else Shuffle(window=1_024)
            assert_rows(RemoteDataset(server.address, order=order, batch_size=320, layout="scipy"), large.X)
            read.append(server.counters()["source_bytes"])
    assert read[1] <= 1.02 * read[0]


def test_map_runs_ahead_in_other_threads_and_keeps_the_order(atlas):
    threads = set()

    def slow_at_first(batch, seeds):
        threads.add(threading.get_ident())
        time.sleep(0.02 * (int(batch["index"][0]) % 3 == 0))
        assert seeds.dtype == np.uint64 and seeds.shape == batch["index"].shape
        return batch["index"], batch["X"].sum(1)

    options = {"batch_size": 20, "layout": "dense", "device": "cpu"}
    address = Connection(atlas.address, threads=3, prefetch=6)
    mapped = list(RemoteDataset(address, preprocess=[Normalize(7), Map(slow_at_first)], **options))
    assert [rows.tolist() for rows, _ in mapped] == indices(RemoteDataset(atlas.address, **options))
    np.testing.assert_allclose(torch.cat([totals for _, totals in mapped]), 7, rtol=1e-5)
    assert threading.get_ident() not in threads


def test_an_error_in_map_comes_in_its_turn_from_the_callers_line(atlas):
    def divide(batch, seeds):
        return 1 // int(batch["index"][0] - 30)

    options = {"batch_size": 10, "order": cellfeed.Sequential()}
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(RemoteDataset(atlas.address, preprocess=[Map(divide)], **options))
    assert len(seen) == 3 and traceback.extract_tb(caught.tb)[-1].name == "divide"
    assert "divide) raised this for the batch of rows [30, 31" in caught.value.__notes__[0]
    with fails("returned None"):
        next(iter(RemoteDataset(atlas.address, preprocess=[Map(lambda batch, seeds: None)], **options)))
    with fails("then one Map"):
        RemoteDataset(atlas.address, preprocess=[Map(divide), Normalize()], **options)


def test_provenance_asks_for_the_map_and_keeps_the_other_steps(atlas):
    record = json.loads(json.dumps(listed(atlas, ByEpoch(), preprocess=[Normalize(5), Map(with_seeds)]).provenance()))
    with fails(r"pass preprocess=\[Map\(with_seeds\)\]"):
        RemoteDataset.from_provenance(atlas.address, record, batch_size=50)
    again = RemoteDataset.from_provenance(atlas.address, record, batch_size=50, preprocess=[Map(with_seeds)])
    first, second = (list(again).pop() for _ in range(2))
    np.testing.assert_allclose(first["X"].sum(1), 5, rtol=1e-5)
    assert first["seeds"].tolist() == second["seeds"].tolist()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("more", [0, 3])
def test_a_seeded_sampler_with_no_set_epoch_resumes_in_a_later_epoch(atlas, workers, more):
    def seeded():
        return BatchSampler(RandomSampler(range(700), generator=torch.Generator().manual_seed(1)), 100, False)

    alone, saved, resumed = seeded(), listed(atlas, seeded()), listed(atlas, seeded())
    epochs = [list(alone) for _ in range(4)]
    assert [indices(saved), indices(saved), indices(islice(saved, more))] == [*epochs[:2], epochs[2][:more]]
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    loader = forking_loader(resumed, workers)
    assert [indices(loader), indices(loader)] == [epochs[2][more:], epochs[3]]


class SeedsNumPy:
    set_epoch = staticmethod(np.random.seed)

    def __iter__(self):
        return (np.random.randint(0, 1_000, 3) for _ in range(6))


def test_workers_keep_a_samplers_own_seeding_and_do_not_repeat_a_generator(atlas):
    loader = DataLoader(listed(atlas, SeedsNumPy()), batch_size=None, num_workers=2)
    for epoch in range(2):
        assert indices(loader) == np.random.RandomState(epoch).randint(0, 1_000, (6, 3)).tolist()
    loader = forking_loader(listed(atlas, ([row] for row in range(4))), 2)
    assert indices(loader) == [[0], [1], [2], [3]]
    with fails("a generator is used up"):
        list(loader)


def test_take_refuses_rows_that_added_files_have_moved(tmp_path):
    cells = write_files(tmp_path / "b", [50])
    with Server(tmp_path) as server:
        old = RemoteDataset(server.address, batch_size=5, layout="scipy")
        write_files(tmp_path / "a", [20], prefix="new", density=0.3)
        server.reload()
        new = RemoteDataset(server.address, batch_size=5, layout="scipy")
        with fails("renumbered_rows"):
            new.take([3])
        assert_rows([old.take([3])], cells.X)
        assert new.take(next(iter(new))["index"])["X"].shape[0] == 5
