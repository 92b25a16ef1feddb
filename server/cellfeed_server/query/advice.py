"""Guesses at the options that a dataset needs: the layer with counts, and obs columns that are the same one."""

import re
from collections import Counter
from collections.abc import Iterable

from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member

_PARTS_OF_COUNTS = ("spliced", "unspliced", "ambiguous", "spanning")  # RNA velocity's layers.


def counts_layer(member: Member) -> str | None:
    """The layer to serve as X, if X does not hold counts and that one does."""
    if "X" in member.views and member.views["X"].sample.counts is not False:
        return None
    found = [name for name, view in member.views.items() if view.sample.counts and name not in _PARTS_OF_COUNTS]
    return min(found, key=lambda name: (name != "counts", "count" not in name.lower(), name != "raw"), default=None)


def alike_columns(dataset: Dataset, columns: Iterable[pb.DescribeResponse.Column]) -> dict[str, list[str]]:
    """For a column, its other spellings in other sources. A source that has two spellings means two things by them."""
    layouts = Counter(tuple(member.source.obs.columns) for member in dataset.members)
    holders: dict[str, set[int]] = {}
    for number, layout in enumerate(layouts):
        for name in layout:
            holders.setdefault(name, set()).add(number)
    spellings: dict[tuple[str, bool], list[str]] = {}
    for column in columns:
        if column.name in holders:
            spellings.setdefault((_stem(column.name), column.type == "labels"), []).append(column.name)
    fixed, sources, found = _named_by_options(dataset), list(layouts.values()), {}
    for names in spellings.values():
        held = [number for name in names for number in holders[name]]
        if len(names) > 1 and len(held) == len(set(held)) and len(fixed.intersection(names)) < 2:
            best = max(names, key=lambda n: (n in fixed, sum(sources[i] for i in holders[n]), n.islower(), "_" in n))
            found[best] = [name for name in names if name != best]
    return found


def _stem(column: str) -> str:
    """The same for `Cell.Type` and `cell_type`, and for `donor` and `donor_id`."""
    return re.sub(r"[\s._-]+", "", re.sub(r"(?:[\s._-](?i:id)|(?<=[a-z])I[Dd])$", "", column)).casefold()


def _named_by_options(dataset: Dataset) -> set[str]:
    """Renaming these columns would break an option."""
    names = {*dataset.config.relabel, *(table.on for table in dataset.config.obs_file)}
    for member in dataset.members:
        names.update(member.spec.rename.values(), member.spec.constants, member.spec.numeric)
    return names
