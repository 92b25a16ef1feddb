"""The sources that a job keeps to, and their form in a saved state."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cellfeed import _checks as check
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.v1 import feed_pb2 as pb

_MOST_SPELLED_OUT = 200


@dataclass
class KeptSources:
    ids: list[str]
    marks: bytes  # Empty from a server that is too old for `sources`.

    @classmethod
    def of(cls, prepared: pb.Prepared) -> "KeptSources":
        return cls(list(prepared.sources), prepared.source_marks)

    def pin(self, query: pb.Query) -> None:
        query.ClearField("kept_sources")
        query.kept_sources.extend(self.ids)
        query.kept_marks = self.marks

    def saved(self) -> dict[str, Any]:
        """Each id's mark. A long list is compressed."""
        return {"compressed": [self._compressed]} if len(self.ids) > _MOST_SPELLED_OUT else self._by_id()

    def _by_id(self) -> dict[str, str]:
        size = len(self.marks) // len(self.ids)
        return {name: self.marks[place * size : (place + 1) * size].hex() for place, name in enumerate(self.ids)}

    @cached_property
    def _compressed(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(self.ids).encode() + b"\n" + self.marks, 1)).decode()


def given_sources(sources: Any) -> KeptSources:
    """From a list of ids, or from what a state holds."""
    try:
        found = _from_state(sources) if isinstance(sources, Mapping) else KeptSources(sources, b"")
    except (TypeError, ValueError, IndexError, zlib.error):
        raise Error(f'sources={short(sources)} is wrong; give a list of ids, or state["sources"]') from None
    if not (ids := list(check.texts("sources", found.ids))):
        raise Error("sources is empty; list at least one id, or pass None for all")
    return KeptSources(ids, found.marks)


def _from_state(saved: Mapping[str, Any]) -> KeptSources:
    if not isinstance(saved.get("compressed"), list):
        return KeptSources(list(saved), bytes.fromhex("".join(saved.values())))
    data = zlib.decompressobj().decompress(base64.b64decode(saved["compressed"][0]), limits.MESSAGE_BYTES)
    ids, _, marks = data.partition(b"\n")
    return KeptSources(json.loads(ids), marks)


def resume_hint(state: Mapping[str, Any], mine: KeptSources) -> str:
    """What to pass, if a state of other data may be one of this dataset before it grew."""
    if "sources" not in state:
        return "If sources were added since, create the dataset with sources=[the earlier ids]. "
    if set(then := given_sources(state["sources"]).ids) == set(mine.ids):
        return ""
    return (
        f"The state is of {len(then):,} sources and this dataset of {len(mine.ids):,}: "
        'to resume, create it with sources=state["sources"]. '
    )
