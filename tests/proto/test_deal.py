from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cellfeed._deal import Deal
from cellfeed_server.service.framing import DuePositions


def stated_sizes(n, batch, world, drop_last):
    """The rule in words, one batch at a time."""
    full, tail = divmod(n, batch * world)
    if drop_last or not tail:
        return [batch] * (full * world)
    if full and tail < 2 * world:
        return [batch] * ((full - 1) * world) + [len(x) for x in np.array_split(range(tail + batch * world), 2 * world)]
    return [batch] * (full * world) + [len(x) for x in np.array_split(range(tail), world)]


def bounds(deal):
    return [deal.bounds(step, rank) for step in range(deal.steps) for rank in range(deal.world)]


@settings(max_examples=500)
@given(st.integers(0, 300), st.integers(0, 50), st.integers(1, 12), st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_dealing_follows_the_stated_rule_and_resumes_to_the_same_batches(n, start, batch, world, unit, drop_last):
    deal = Deal((start + n) * unit, start * unit, batch * unit, world, unit, drop_last)
    edges = (start + np.cumsum([0, *stated_sizes(n, batch, world, drop_last)])) * unit
    assert bounds(deal) == list(pairwise(edges))
    assert deal.has_empty_batch == (0 in np.diff(edges))
    for step in range(deal.steps + 1) if not deal.has_empty_batch else ():
        resumed = Deal(deal.length, deal.position_after(step), batch * unit, world, unit, drop_last)
        assert bounds(resumed) == bounds(deal)[step * world :]


@settings(max_examples=200)
@given(
    st.integers(1, 200),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(0, 200),
)
def test_the_server_walks_exactly_a_workers_batches(n, batch, world, workers, most, skip):
    deal = Deal(n, 0, batch, world)
    steps = range(workers - 1, deal.steps, workers)
    cursor, walked = DuePositions(deal.runs(world - 1, steps)), []
    position = cursor.first(skip)
    while position is not None:
        walked += cursor.take(position, (position // 16 + 1) * 16, most).tolist()
        position = cursor.first(walked[-1] + 1)
    assert walked == [p for step in steps for p in range(*deal.bounds(step, world - 1)) if p >= skip]
