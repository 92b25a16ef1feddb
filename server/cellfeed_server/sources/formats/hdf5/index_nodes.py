"""Fetches a chunk index a level at a time. HDF5 would ask for its thousands of nodes one after another.

HDF5 still does the reading, so a node that is misjudged here costs only time.
"""

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.storage.extents import Extents, union
from cellfeed_server.sources.storage.ranged import RangedFile

_CHUNK_TREE = b"TREE\x01"  # A version 1 B-tree, which is what h5py writes by default.
_LEVEL, _COUNT, _ENTRIES = 5, slice(6, 8), 24
_ARRAY_BRANCHES = (b"EAIB", b"EASB")  # An extensible array's blocks that end in addresses, and then a checksum.
_ARRAY_LEAF_BYTES = 20 << 10  # Enough for the data blocks of an array's first 130,000 chunks.


def is_branch(node: bytes) -> bool:
    """Whether some bytes are a node of a chunk index that has others under it."""
    in_tree = node.startswith(_CHUNK_TREE) and len(node) > _ENTRIES and node[_LEVEL] > 0
    return in_tree or node.startswith(_ARRAY_BRANCHES)


def fetch_under(file: RangedFile, branch: bytes, rank: int) -> tuple[list[Extents], list[int]]:
    """The levels under a branch, for a dataset of `rank` axes; and the addresses of the branches that were followed."""
    if branch.startswith(_ARRAY_BRANCHES):
        words = branch[(len(branch) - 4) % 8 : -4]
        return [_fetch(file, np.frombuffer(words, "<i8"), _ARRAY_LEAF_BYTES)], []
    nodes, size, levels, followed = [branch], len(branch), [], list[int]()
    for level in reversed(range(branch[_LEVEL])):
        children = np.unique(np.concatenate([_children(node, rank) for node in nodes]))
        levels.append(_fetch(file, children, size))
        found = (levels[-1].find(child, child + size) for child in children.tolist() if level)
        nodes = [node.tobytes() for node in found if node is not None]
        if not (nodes := [node for node in nodes if node.startswith(_CHUNK_TREE + bytes([level]))]):
            break
        followed += children.tolist()
    return levels, followed


def _children(node: bytes, rank: int) -> Array:
    """Each address follows a key: a chunk's size and filter mask, and its offset on each axis and one more."""
    words = np.frombuffer(node, "<i8", (len(node) - _ENTRIES) // 8, _ENTRIES)
    return words[rank + 2 :: rank + 3][: int.from_bytes(node[_COUNT], "little")]


def _fetch(file: RangedFile, addresses: Array, size: int) -> Extents:
    addresses = addresses[(addresses > 0) & (addresses < file.size)]
    ranges = union(addresses, np.minimum(addresses + size, file.size))
    return Extents(*ranges, file.read_joined(*ranges))
