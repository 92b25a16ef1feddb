"""The cells that two queries have in common. They may number them differently, so cells are compared by source."""

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.checks import copies
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.work import Work


def count_shared(served: Dataset, one: Resolved, other: Resolved, with_copies: bool, work: Work) -> int:
    """`served` has all of the first query's sources. With copies, a cell is shared too if it is in two of those."""
    mine, theirs = _given(one, served, work), _given(other, served, work)
    shared = int(np.count_nonzero(mine & theirs))
    if shared or not with_copies:
        return shared
    return copies.between(served, mine, theirs, work)


def _given(query: Resolved, served: Dataset, work: Work) -> Array:
    """For each cell of `served`, whether the query may give it."""
    own = np.full(query.dataset.n_cells, query.served is None)
    for rows in query.served or ():
        own[rows] = True
    if query.dataset is served:
        return own
    twins = {(member.record.place, member.n_cells): member for member in served.members}
    given = np.zeros(served.n_cells, np.bool_)
    for member in query.dataset.members:
        work.check()
        if (twin := twins.get((member.record.place, member.n_cells))) is not None:
            start, first = served.start_of(twin), query.dataset.start_of(member)
            given[start : start + member.n_cells] |= own[first : first + member.n_cells]
    return given
