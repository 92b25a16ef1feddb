"""Records of bytes, one for each row: the form in which the store takes and gives all data."""

from typing import NamedTuple

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import offsets_of


class Records(NamedTuple):
    """Record i is `data[offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    data: Array
    totals: Array | None = None  # For packed rows: each one's sum.


def joined(parts: list[Records]) -> Records:
    """One or more parts end to end. Their offsets start at 0."""
    if len(parts) == 1:
        return parts[0]
    sizes = np.concatenate([np.diff(part.offsets) for part in parts])
    data = np.concatenate([part.data[: part.offsets[-1]] for part in parts])
    totals = [part.totals for part in parts if part.totals is not None]
    return Records(offsets_of(sizes), data, np.concatenate(totals) if len(totals) == len(parts) else None)
