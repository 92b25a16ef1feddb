"""Which replica a row falls to."""

from collections.abc import Sequence

from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.store.track import Track

_STRIPE_PAGES = 16
_STRIPE_ROWS = 16_384


def check_part(part: pb.StreamRequest.Part) -> None:
    limits.within("the number of replicas", part.count, limits.REPLICAS)
    if part.index >= max(part.count, 1):
        raise Error(f"part {part.index} of {part.count} does not exist; count parts from 0")


def falls_to(part: pb.StreamRequest.Part, tracks: Sequence[Track], n_cells: int, rows: Array) -> Array:
    """A mask over `rows`. Replicas take turns in stripes of several pages, so few chunks lie between two of them."""
    if tracks and not part.by_row:
        units, total, stripe = tracks[0].pages_of(rows), tracks[0].n_pages, _STRIPE_PAGES
    else:
        units, total, stripe = rows.astype("int64"), n_cells, _STRIPE_ROWS
    stripes = part.count * max(1, total // (stripe * part.count))
    return units * stripes // total % part.count == part.index
