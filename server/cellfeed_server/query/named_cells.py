"""Finds cells by name, in one pass over the selected cells' names."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset import tracks
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import NAME
from cellfeed_server.query.resolved import layer_of
from cellfeed_server.query.selection import Selector
from cellfeed_server.work import Work, slabs

_LEAST_NAMES_AT_ONCE = 1 << 18


def named_cells(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Iterator[pa.Table]:
    limits.within("the number of names", len(request.names), limits.NAMES, "select with where= or obs_file")
    wanted = pa.chunked_array([request.names[slab] for slab in slabs(len(request.names))], pa.large_string())
    selection = Selector(dataset, layer_of(request.query), work).select(request.query.selection)
    texts = map(tracks.texts_of, dataset.store.scan(dataset.text_track(NAME), selection.sorted, work.stop))
    done = 0
    # Each search hashes all that is wanted, so it takes at least as many names.
    for names in _gathered(texts, max(len(wanted), _LEAST_NAMES_AT_ONCE)):
        hits = np.flatnonzero(pc.is_in(names, wanted).to_numpy(zero_copy_only=False))
        rows = done + hits if selection.sorted is None else selection.sorted[done + hits].astype(np.int64)
        work.advance(done := done + len(names), len(selection))
        yield pa.table({"feed_index": rows, NAME: names.take(hits)})


def _gathered(pieces: Iterator[pa.Array], least: int) -> Iterator[pa.Array]:
    held: list[pa.Array] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= least:
            yield pa.concat_arrays(held)
            held.clear()
    if held:
        yield pa.concat_arrays(held)
