"""Asks the replicas for each gene's sums over groups of cells, and puts their parts together."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._progress import progress
from cellfeed._transport import calls
from cellfeed._transport.endpoints import Endpoint
from cellfeed._transport.parts import ask_in_parts
from cellfeed._transport.queries import heed
from cellfeed_proto import frames
from cellfeed_proto.findings import Finding
from cellfeed_proto.moments import Moments
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb


@dataclass
class GroupSums:
    """All have a row for each group."""

    labels: dict[str, pa.ChunkedArray]
    cells: Array
    measured: Array  # By gene, the cells that were measured for it.
    sums: Array  # By gene; or for moments, by the fields of `Moments` and then by gene.

    def moments(self, group: int) -> Moments:
        """Without the zeros."""
        return Moments(*self.sums[group])

    def over_measured(self, group: int) -> Moments:
        """With a zero for each other cell that was measured for the gene. A stored value shows that a cell was."""
        stored = self.moments(group)
        return stored.with_zeros(np.maximum(self.measured[group], stored.n))


class Summer:
    """Any number of passes over one query's cells, which fail if the data changes between them."""

    def __init__(self, connection: Connection, query: pb.Query, prepared: pb.Prepared) -> None:
        self._connection, self._query, self.prepared = connection, query, prepared
        self.genes = pa.array(list(prepared.genes), pa.large_string())
        self._told = set(map(Finding.of, prepared.findings))

    def judge(self, own: Iterable[Finding] = ()) -> None:
        """Call before the first pass, with the findings of whatever will use the sums."""
        check.judge([*map(Finding.of, self.prepared.findings), *own], self.prepared.allowed, self.prepared.dataset)

    def sum(self, title: str, moments: bool = True, **steps: Any) -> GroupSums:
        """`steps` are fields of SumRequest."""
        about = {"query": self._query, "digests": self.prepared.digests, "paging": self.prepared.paging}
        reached, lock = dict[int, tuple[int, int]](), threading.Lock()

        def ask(endpoint: Endpoint, part: pb.StreamRequest.Part, stop: threading.Event) -> list[pa.Table]:
            request, pieces = pb.SumRequest(**about, part=part, moments=moments, **steps), []  # type: ignore[arg-type]
            for reply in calls.replies(self._connection, endpoint, "Sum", request, pb.FetchResponse):
                if stop.is_set():
                    break
                pieces += [frames.read_table(data)] if (data := reply.table) else []
                with lock:
                    heed(reply, self._told)
                    reached[part.index] = reply.progress.done, reply.progress.total
                    advance(*map(sum, zip(*reached.values(), strict=True)))
            return pieces

        with progress(title) as advance:
            parts = ask_in_parts(self._connection, not self.prepared.paging, ask)
        return reduce(_merged, (_read(pa.concat_tables(parts.pop(0)), moments) for _ in range(len(parts))))


def _read(table: pa.Table, moments: bool) -> GroupSums:
    def numbers(name: str, *shape: int) -> Array:
        return np.concatenate([chunk.flatten().to_numpy() for chunk in table[name].chunks]).reshape(
            len(table), *shape, -1
        )

    labels = {name.removeprefix("labels/"): table[name] for name in table.column_names if name.startswith("labels/")}
    sums = numbers("sums", len(Moments._fields)) if moments else numbers("sums")
    return GroupSums(labels, table["cells"].to_numpy().copy(), numbers("measured").astype(np.int64), sums)


def _merged(total: GroupSums, part: GroupSums) -> GroupSums:
    total.cells += part.cells
    total.measured += part.measured
    if total.sums.ndim == 2:
        total.sums += part.sums
    else:
        for group in range(len(total.sums)):
            total.sums[group] = total.moments(group).merged(part.moments(group))
    return total
