"""Chunks that were lost or never written. HDF5 and Zarr both read one as a fill value, with no error.

Zarr's writers leave out any chunk that is all fill value, so absence alone is no fault. Any value can be right in a
dense array or a column. The arrays here have a structure that tells more.
"""

from collections.abc import Iterator

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.sources.anndata.tree import Gap, Node
from cellfeed_server.sources.findings import Findings

_REMEDY = "the data was not written or copied to its end, so write or copy it again"


def check_distinct(node: Node, empty_is_right: bool = False) -> None:
    """For names and categories, of which no two are the fill value."""
    gaps = node.gaps()
    absent = sum(gap.stop - gap.start for gap in gaps)
    if absent > 1 or (absent and not empty_is_right and node.values(gaps[0].start, gaps[0].stop)[0].as_py() == ""):
        raise _lost(node, gaps[0])


def check_sparse(group: Node, width: int, findings: Findings, subject: Subject) -> None:
    """For a CSR or CSC matrix whose offsets rise. `width` is the size of the axis that its indices count along."""
    indptr, indices, data = group["indptr"], group["indices"], group["data"]
    _check_offsets(indptr, indices, width)
    doubtful = [(indices, gap) for gap in _doubtful_indices(indptr, indices, width)]
    for gap in data.gaps():
        if not np.nan_to_num(data.stored().slice(gap.start, gap.start + 1)).any():
            if not data.drops_filled_chunks:
                raise _lost(data, gap)
            doubtful.append((data, gap))  # A sparse matrix may store zeros, though few do.
            break
    for node, gap in doubtful[:1]:
        cause = f"{_absent(node, gap)}, and those entries read as zeros"
        findings.add(Finding("unwritten_data", cause, _REMEDY, subject))


def _check_offsets(indptr: Node, indices: Node, width: int) -> None:
    """Offsets that read as the fill value give the entries of all their rows to one row, where indices then repeat."""
    for gap in indptr.gaps():
        for row in (gap.start - 1, gap.stop - 1):
            if 0 <= row < indptr.shape[0] - 1:
                start, stop = indptr.stored().slice(row, row + 2).tolist()
                if stop - start > width or len(np.unique(indices.stored().slice(start, stop))) < stop - start:
                    raise _lost(indptr, gap)


def _doubtful_indices(indptr: Node, indices: Node, width: int) -> Iterator[Gap]:
    """Raises if a row would have one index twice. Yields gaps that are right only if their rows are unsorted."""
    gaps = indices.gaps() if width > 1 else []
    if not gaps:
        return
    edges = np.unique(indptr.stored().slice(0, indptr.shape[0])).astype(np.int64)
    for gap in gaps:
        first, last = np.searchsorted(edges, [gap.start + 1, gap.stop])
        if last - first < gap.stop - gap.start - 1:
            raise _lost(indices, gap)
        if edges[first - 1] != gap.start:
            yield gap


def _absent(node: Node, gap: Gap) -> str:
    return f"{node.path.lstrip('/')} is missing its chunk {gap.chunk} (entries {gap.start:,} to {gap.stop - 1:,})"


def _lost(node: Node, gap: Gap) -> DataError:
    return DataError(f"{_absent(node, gap)}; {_REMEDY}")
