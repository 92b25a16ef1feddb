"""Keeps what takes a read of each of many sources in the disk cache, so that a later start opens none for it."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_server.catalog.opening import Member
from cellfeed_server.dataset import records
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.sources.findings import recalled, recorded
from cellfeed_server.store.disk import Disk, learnt_name


class RememberedResults:
    """A record holds until any of the sources is touched, added or removed, and the next one then replaces it."""

    def __init__(self, disk: Disk, members: list[Member], dataset: str) -> None:
        self._disk, self._members = disk, members
        self._place = repr(("results", dataset, members[0].place))
        self._state = digest(*map(_state, members))

    def facts(self, what: str, find: Callable[[], Any]) -> Any:
        """`find` gives plain data. Its tuples may come back as lists."""
        file = learnt_name(self._place, "", what)
        if (found := records.recall(self._disk, file, self._state)) is not None:
            return found[0]
        records.keep(self._disk, file, self._state, facts := find())
        return facts

    def column(self, name: str, join: Callable[[], JoinedColumn]) -> JoinedColumn:
        file, subject = learnt_name(self._place, "", f"column {name}"), Subject("column", name)
        if (found := records.recall(self._disk, file, self._state)) is None:
            self._keep(file, subject, column := join())
            return column
        (mixed_precision, mixed_kinds, orders, unused, findings), arrays = found
        for number, finding in findings:
            self._members[number].source.findings.add(recalled(finding))
        values = arrays["values"].to_numpy(zero_copy_only=False, writable=True)
        mask = arrays["mask"].to_numpy(zero_copy_only=False) if "mask" in arrays else None
        orders = tuple(map(tuple, orders))
        return JoinedColumn(values, arrays.get("labels"), mask, mixed_precision, mixed_kinds, orders, frozenset(unused))

    def _keep(self, file: str, subject: Subject, column: JoinedColumn) -> None:
        """With the findings that reading it gave its sources."""
        findings = [
            (number, recorded(finding))
            for number, member in enumerate(self._members)
            for finding in member.source.findings
            if member.as_served(finding.subject) == subject
        ]
        parts = {"values": column.values, "labels": column.labels, "mask": column.mask}
        arrays = {key: pa.array(part) for key, part in parts.items() if part is not None}
        facts = [column.mixed_precision, column.mixed_kinds, column.orders, sorted(column.unused), findings]
        records.keep(self._disk, file, self._state, facts, arrays)


def _state(member: Member) -> str:
    stamp = "" if member.watch is None else member.watch.seen.stamp
    beside = list(member.source.stamps.values())[1:]  # Its own file shows in `stamp` or in its version.
    options = member.spec.model_dump_json(exclude={"gene_table"})  # Its URL may be signed anew.
    return repr((member.place, member.version, stamp, member.source.reading, beside, options))
