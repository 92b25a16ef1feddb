"""The obs columns of a batch."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed import _checks as check
from cellfeed._options import Labels, Text
from cellfeed_proto import frames
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

Wanted = str | Labels | Text
_DENSE_IDS = 1 << 24


def wanted_columns(obs: Any) -> dict[str, Wanted]:
    columns: dict[str, Wanted] = {}
    for item in check.items("obs", obs):
        if not isinstance(item, str | Labels | Text):
            raise Error(f"obs has {short(item)}; give column names, Labels(...) or Text(...)")
        name = check.text("an entry of obs", item) if isinstance(item, str) else item.column
        if columns.setdefault(name, Text(name) if item == "feed_name" else item) not in (item, Text("feed_name")):
            raise Error(f"obs asks for {name!r} in two forms; keep one")
    return columns


def field_name(name: str, wanted: Wanted) -> str:
    return f"{'obs' if isinstance(wanted, str) else 'labels' if isinstance(wanted, Labels) else 'text'}/{name}"


class BatchColumn(NamedTuple):
    name: str
    field: str
    is_text: bool
    nullable: bool
    categories: list[Any] | None = None
    ids: Array | None = None  # For each of the server's codes, with the missing one last.
    unknown: list[Any] | None = None  # Labels that selected cells have and the vocabulary lacks.
    findings: tuple[Finding, ...] = ()

    @property
    def pinned(self) -> bool:
        """Whether the user chose its codes."""
        return self.field.startswith("labels/")

    @classmethod
    def of(cls, name: str, wanted: Wanted, field: pb.Prepared.Field) -> "BatchColumn":
        column = cls(name, field.name, isinstance(wanted, Text), field.nullable)
        if not field.labels:
            return column
        served = frames.read_table(field.labels).column(0).combine_chunks()
        labels = served.to_pylist()
        if not isinstance(wanted, Labels):
            return column._replace(categories=labels, ids=np.append(np.arange(len(labels)), -1))
        vocab: dict[Any, int] = dict(wanted.vocab)
        found = dict(zip(find(vocab, served), vocab.values(), strict=True))
        ids = [vocab.get(label, found.get(place)) for place, label in enumerate(labels)]
        unknown = [
            label for label, id_, used in zip(labels, ids, field.selected[1:], strict=True) if id_ is None and used
        ]
        if unknown and wanted.unknown == "error":
            raise Error(
                f"column {name!r} has labels that its vocab lacks: {some(unknown)}; add them, or pass unknown=<id>"
            )
        other = wanted.missing if wanted.unknown == "error" else wanted.unknown
        table = np.array([*(other if id_ is None else id_ for id_ in ids), wanted.missing], np.int64)
        by_id = {id_: label for label, id_ in reversed(vocab.items())}
        top = max(by_id, default=-1)
        categories = [by_id.get(id_) for id_ in range(top + 1)] if top < _DENSE_IDS else None
        findings = []
        if unknown and all(id_ is None for id_ in ids):
            cause = f"the vocab of column {name!r} has none of its labels, such as {some(unknown, 3)}"
            remedy = "spell them alike, in the vocab or with the option relabel"
            findings.append(Finding("unknown_label", cause, remedy, Subject("column", name)))
        return column._replace(categories=categories, ids=table, unknown=unknown, findings=tuple(findings))
