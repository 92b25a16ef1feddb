"""Saved stream states: what a position is a position in, and whether a state is of this stream."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from cellfeed import _checks as check
from cellfeed import _migrations
from cellfeed._batch.assembler import BatchColumn
from cellfeed._deal import Dealer
from cellfeed._options import Batches, Order
from cellfeed._sources import KeptSources, resume_hint
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.labels import spelling
from cellfeed_proto.v1 import feed_pb2 as pb

FORMAT = 1
_MEANINGS = {
    "fingerprint": "the data (its fingerprint)",
    "selection": "the selection (sources, where, rows or split)",
    "order": "the order",
    "sampling": "the values of the sampling columns",
    "seed": "the seed",
}


def identity(prepared: pb.Prepared, order: Order, seed: int) -> dict[str, Any]:
    """What a position is a position in."""
    fields = {"sharded": order.sharded} if isinstance(order, Batches) else asdict(order)
    described = json.loads(json.dumps({"kind": type(order).__name__, **fields}))
    digests = prepared.digests
    return {
        "version": FORMAT,
        "fingerprint": digests["data"],
        "selection": digests["selection"],
        "order": described,
        "sampling": digests["sampling"],
        "seed": seed,
    }


def label_marks(columns: Sequence[BatchColumn]) -> dict[str, str]:
    """For each coded column, how many codes it has and a hash of what they mean."""
    return {column.name: _mark(column.categories) for column in columns if column.categories is not None}


def _mark(categories: list[Any]) -> str:
    return (
        f"{len(categories)}:{digest(json.dumps([None if label is None else spelling(label) for label in categories]))}"
    )


def changed_labels(state: Mapping[str, Any], marks: Mapping[str, str], columns: Sequence[BatchColumn]) -> list[Finding]:
    cause = "the labels of {!r} have changed since the state was saved, so its codes mean other labels now"
    remedy = 'pin the old codes with Labels(column, record["labels"][column]), from the provenance record'
    names = _recoded(state, marks, columns)
    return [Finding("changed_labels", cause.format(name), remedy, Subject("column", name)) for name in names]


def _recoded(state: Mapping[str, Any], marks: Mapping[str, str], columns: Sequence[BatchColumn]) -> list[str]:
    """The columns whose codes are not those of a state. Labels that were added at the end move no code."""
    saved = state.get("labels")
    found = []
    for column in columns if isinstance(saved, Mapping) else ():
        then = str(state["labels"].get(column.name, marks.get(column.name)))
        if column.categories is not None and then != marks[column.name]:
            count = then.partition(":")[0]
            if not (count.isdecimal() and _mark(column.categories[: int(count)]) == then):
                found.append(column.name)
        elif column.categories is None and column.name in state["labels"] and column.field.startswith("obs/"):
            found.append(column.name)  # It held labels, and holds numbers now.
    return found


def _may_be_sources(state: Mapping[str, Any], differing: list[str]) -> bool:
    return "fingerprint" in differing or ("selection" in differing and state["sources"] is not None)


def checked(state: Any, mine: dict[str, Any], sources: KeptSources, dealer: Dealer) -> tuple[int, int, int | None]:
    """A state's epoch, position and next worker, if it is a state of this stream."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise Error(f"{short(state)} is not a stream state; pass what state_dict() returned")
    if state["version"] != FORMAT:
        raise Error(
            f"the state has format version {short(state['version'])}, and this cellfeed reads {FORMAT}; upgrade it"
        )
    if lacking := [key for key in (*_MEANINGS, "epoch", "position") if key not in state]:
        raise Error(f"the state has no {lacking[0]!r}; pass what state_dict() returned, whole")
    state = _migrations.current_state(state)
    differing = [key for key in _MEANINGS if state[key] != mine[key]]
    if differing:
        # Other cells or another order bring other sampling values with them.
        shown = [key for key in differing if key != "sampling"] or differing
        found = "; ".join(
            f"{_MEANINGS[key]} was {short(state[key], 200)} and is {short(mine[key], 200)}" for key in shown
        )
        hint = resume_hint(state, sources) if _may_be_sources(state, differing) else ""
        remedy = f"{hint}Otherwise restore" if hint else "Restore"
        raise Error(f"the state is from another stream: {found}. {remedy} those, or start afresh with set_epoch")
    position = check.whole("the state's position", state["position"], 0, dealer.length)
    if position % dealer.unit:
        raise Error(
            f"the state's position {position} is inside a set of {dealer.unit}; pass what state_dict() returned"
        )
    worker = check.whole("the state's next_worker", state["next_worker"]) if "next_worker" in state else None
    return check.whole("the state's epoch", state["epoch"], 0, limits.EPOCHS), position, worker
