"""A few bytes for each source, by which a job finds it again among later ones. Saved states hold them."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import digest
from cellfeed_server.catalog.opening import Member
from cellfeed_server.catalog.survey import FEWEST_RUNS, sampled_runs

_LAYOUT = struct.Struct("<BBH3s")


class Mark(NamedTuple):
    runs: int  # Sampled in it.
    folders: int  # At the start of its served id, and not in the job's id for it.
    cells: int  # As `cells_mark` gives it.
    content: bytes

    def packed(self) -> bytes:
        return _LAYOUT.pack(*self)


def identity(member: Member) -> Iterator[str]:
    """What a fingerprint covers of a source, but for its id."""
    yield from (str(member.n_cells), member.names_digest)
    for name, view in sorted(member.views.items()):
        yield from (name, view.genes.digest, view.sample.digest)
    if member.source.modalities is not None:  # A 10x file's are in X's sample.
        for name, view in sorted(member.modalities.items()):
            yield from (name, view.genes.digest, view.sample.digest)


def cells_mark(member: Member) -> int:
    return member.n_cells & 0xFFFF


def content_mark(member: Member) -> bytes:
    return bytes.fromhex(digest("\0".join(identity(member))))[:3]


def unpack(packed: bytes, count: int) -> list[Mark]:
    marks = list(map(Mark._make, _LAYOUT.iter_unpack(packed))) if len(packed) == count * _LAYOUT.size else []
    runs = {mark.runs for mark in marks}
    if len(runs) != 1 or not FEWEST_RUNS <= min(runs) <= sampled_runs(count):
        raise Error('the marks of sources= are damaged; pass state["sources"] whole, or a list of ids')
    return marks
