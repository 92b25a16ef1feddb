"""The argument `sources`, and its form in a saved state.

A list of ids selects cells. A mapping keeps to the sources that a job began with, as if they were served alone:

    {id: mark}                            a mark is text, or None if it is not known
    {"compressed": [text]}                the same, for many sources
    {"served": ..., "selected": ...}      one of those, and the job's list

A mark is never a list or a mapping, so no id can be taken for one of these keys.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cellfeed import _checks as check
from cellfeed import _migrations
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.v1 import feed_pb2 as pb

_MOST_SPELLED_OUT = 200


@dataclass(frozen=True)
class KeptSources:
    """`ids` are those that a job keeps to, or empty for what is served. `selected` is its list, or empty for all."""

    ids: list[str] = field(default_factory=list)
    marks: bytes = b""  # Equally long for each id, or empty.
    selected: tuple[str, ...] = ()

    def settled(self, prepared: pb.Prepared) -> "KeptSources":
        """Keeps to the sources that are served now, unless it has the marks of others already."""
        return self if self.marks else replace(self, ids=list(prepared.sources), marks=prepared.source_marks)

    def pin(self, query: pb.Query) -> None:
        query.kept_sources[:] = self.ids
        query.kept_marks = self.marks

    def is_like(self, other: "KeptSources") -> bool:
        return set(self.ids) == set(other.ids) and set(self.selected) == set(other.selected)

    def selecting(self, listed: tuple[str, ...]) -> "KeptSources | None":
        """The same sources with another list. None if that names a source that is not among them."""
        found = list(map(self._places_of, listed))
        if not all(found):
            return None
        # A list of them all selects nothing. But a longer id may be a newer namesake's, which only the server can tell.
        is_sure = all(name in self._places or self._places.keys().isdisjoint(endings([name])) for name in listed)
        takes_all = is_sure and len(set(listed)) == len(set().union(*found)) == len(self.ids)
        return replace(self, selected=() if takes_all and not self.selected else listed)

    def only_selected(self) -> "KeptSources":
        """Keeps to the listed sources alone."""
        places = sorted(set().union(*map(self._places_of, self.selected)))
        return KeptSources([self.ids[place] for place in places], b"".join(map(self._mark, places)))

    def _places_of(self, name: str) -> set[int]:
        """An id may be spelled with more of its folders, or with fewer."""
        if name in self._places:
            return {self._places[name]}
        shorter = {self._places[ending] for ending in endings([name]) if ending in self._places}
        return shorter | {place for other, place in self._places.items() if other.endswith(f"/{name}")}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.ids)}

    def _mark(self, place: int) -> bytes:
        size = len(self.marks) // len(self.ids)
        return self.marks[place * size : (place + 1) * size]

    def saved(self) -> dict[str, Any]:
        """As a state holds it, and as `sources=` takes it."""
        served: dict[str, Any]
        if len(self.ids) > _MOST_SPELLED_OUT:
            served = {"compressed": [self._compressed]}
        else:
            served = {name: self._mark(place).hex() or None for place, name in enumerate(self.ids)}
        if len(self.selected) > _MOST_SPELLED_OUT:
            return {"served": served, "selected": KeptSources(list(self.selected)).saved()}
        return {"served": served, "selected": list(self.selected)} if self.selected else served

    @cached_property
    def _compressed(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(self.ids).encode() + b"\n" + self.marks, 1)).decode()


def endings(ids: Iterable[str]) -> Iterator[str]:
    """Each id without one or more of its first folders."""
    for name in ids:
        while "/" in name:
            name = name.partition("/")[2]
            yield name


def given_sources(sources: Any) -> KeptSources:
    """The argument `sources`, checked."""
    if sources is None:
        return KeptSources()
    if not isinstance(sources, Mapping):
        return KeptSources(selected=_ids(sources))
    try:
        if not isinstance(sources.get("served"), Mapping):
            return _kept(sources)
        listed = sources["selected"]
        if isinstance(listed, Mapping):
            listed = _kept(listed).ids
        return replace(_kept(sources["served"]), selected=_ids(listed))
    except (TypeError, ValueError, LookupError, zlib.error):
        raise Error(f'sources={short(sources)} is wrong; give a list of ids, or state["sources"]') from None


def _ids(listed: Any) -> tuple[str, ...]:
    if not (ids := check.texts("sources", listed)):
        raise Error("sources is empty; list at least one id, or pass None for all")
    return ids


def _kept(saved: Mapping[str, Any]) -> KeptSources:
    if isinstance(saved.get("compressed"), list):
        data = zlib.decompressobj().decompress(base64.b64decode(saved["compressed"][0]), limits.MESSAGE_BYTES)
        text, _, marks = data.partition(b"\n")
        return KeptSources(list(_ids(json.loads(text))), marks)
    has_marks = any(mark is not None for mark in saved.values())
    return KeptSources(list(_ids(list(saved))), bytes.fromhex("".join(saved.values())) if has_marks else b"")


def resume_hint(state: Mapping[str, Any], mine: KeptSources) -> str:
    """What to pass, if a state of other cells may be one of this dataset with other sources."""
    if state["sources"] is None:
        return _migrations.NO_SOURCES_HINT
    then = given_sources(state["sources"])
    if then.is_like(mine):
        return ""
    if len(then.ids) != len(mine.ids):
        cause = f"The state is of {len(then.ids):,} sources and this dataset of {len(mine.ids):,}"
    else:
        cause = "The state has other sources, or other ids for them"
    return f'{cause}: to resume, create it with sources=state["sources"]. '
