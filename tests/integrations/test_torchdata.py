import copy
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import cellfeed
from tests.support import indices


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_a_stateful_loader_resumes_exactly_from_anywhere(atlas, workers, persistent):
    def loader(state=None, **options):
        cells = cellfeed.RemoteDataset(atlas.address, batch_size=20, rows=range(93), layout="dense", **options)
        made = StatefulDataLoader(cells, batch_size=None, num_workers=workers, persistent_workers=persistent)
        made.load_state_dict(state or {})
        return made

    plain = loader().dataset
    epochs = [indices(plain) for _ in range(4)]
    first = loader()
    assert indices(first) == epochs[0]
    at_end = copy.deepcopy(first.state_dict())
    batches = iter(first)
    states = [copy.deepcopy(first.state_dict()), *(copy.deepcopy(first.state_dict()) for _ in batches)]
    assert len(states) == 6

    for step, state in enumerate(states):
        resumed = loader(state)
        assert [indices(resumed), indices(resumed)] == [epochs[1][step:], epochs[2]], step
    resumed = loader(at_end)
    assert [indices(resumed), indices(resumed)] == epochs[1:3]
    for taken in (0, 1):
        resumed = loader(states[1])
        assert not taken or indices(islice(resumed, 1)) == epochs[1][1:2]
        again = loader(copy.deepcopy(resumed.state_dict()))
        assert [indices(again), indices(again)] == [epochs[1][1 + taken :], epochs[2]]

    endless = loader(repeat=True)
    batches = iter(endless)
    list(islice(batches, 7))
    assert indices(islice(loader(copy.deepcopy(endless.state_dict()), repeat=True), 6)) == indices(islice(batches, 6))
