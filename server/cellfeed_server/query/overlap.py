"""The cells that two queries have in common. They may number them differently, so cells are compared by source."""

from collections.abc import Iterator

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.dataset.work import Work
from cellfeed_server.query.resolved import Resolved


def count_shared(one: Resolved, other: Resolved, work: Work) -> int:
    numbers = {member.place: number for number, member in enumerate(other.dataset.members)}
    shared = 0
    for number, member in enumerate(one.dataset.members):
        work.check()
        twin = numbers.get(member.place)
        if twin is not None and other.dataset.members[twin].n_cells == member.n_cells:
            shared += int(np.count_nonzero(_given(one, number) & _given(other, twin)))
    return shared


def _given(query: Resolved, number: int) -> Array:
    """For each cell of one source, whether the query may give it."""
    start, stop = query.dataset.starts[number : number + 2].tolist()
    given = np.full(stop - start, query.served is None)
    for rows in _within(query.served or [], start, stop):
        given[rows - start] = True
    return given


def _within(lists: list[Array], start: int, stop: int) -> Iterator[Array]:
    for rows in lists:
        first, last = rows.searchsorted(np.array([start, stop], rows.dtype))
        yield rows[first:last]
