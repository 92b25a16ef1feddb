"""Questions about what a server holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from cellfeed import _checks as check
from cellfeed import _query
from cellfeed._connection import Address, Connection, connection_of
from cellfeed._options import Split
from cellfeed._summaries import tables, variable_genes
from cellfeed._summaries.sums import Summer
from cellfeed._transport import calls
from cellfeed._transport.endpoints import Endpoint
from cellfeed._transport.queries import fetch, prepare
from cellfeed_proto.errors import DataError
from cellfeed_proto.messages import plain
from cellfeed_proto.v1 import feed_pb2 as pb

_UNREAD = ("feed_name", "feed_total", "feed_detected")  # The first is the index, and the others cost a pass.


def connect(address: Address) -> "Client":
    """A client for the server at `address`, once it has answered."""
    return Client(connection_of(address))


class Client:
    """Holds no socket between calls, so it needs no closing. Any `dataset` may be left out if the server has one."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._names = [entry["name"] for entry in self.datasets()]

    def __repr__(self) -> str:
        return f"<cellfeed client of {self.connection}: {', '.join(self._names)}>"

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *details: object) -> None:
        """Nothing is open."""

    def _ask(self, method: str, request: Any, reply: Any, endpoint: Endpoint) -> dict[str, Any]:
        answers = list(calls.replies(self.connection, endpoint, method, request, reply))
        if not answers:
            raise DataError(f"{endpoint.target} gave no reply; check that it is a cellfeed server")
        return plain(answers[-1])

    def datasets(self) -> list[dict[str, Any]]:
        def ask(endpoint: Endpoint) -> list[dict[str, Any]]:
            answer = self._ask("List", pb.ListRequest(), pb.ListResponse, endpoint)
            calls.check_protocol(endpoint, answer["protocol"])
            return answer["datasets"]

        return calls.ask_any(self.connection, ask)

    def describe(self, dataset: str | None = None) -> dict[str, Any]:
        request = pb.DescribeRequest(dataset=_query.query(dataset, None).dataset)
        return calls.ask_any(self.connection, partial(self._ask, "Describe", request, pb.DescribeResponse))

    def status(self) -> dict[str, Any]:
        """The jobs on every replica that answers, and the sums of their counters."""
        ask = partial(self._ask, "Status", pb.StatusRequest(), pb.StatusResponse)
        answers = calls.ask_each(self.connection, lambda endpoint, _: ask(endpoint))
        names = next(iter(answers.values()))["counters"]
        return {
            **{
                kind: [{"server": server, **job} for server, answer in answers.items() for job in answer[kind]]
                for kind in ("jobs", "earlier_jobs")
            },
            "counters": {name: sum(answer["counters"].get(name, 0) for answer in answers.values()) for name in names},
        }

    def obs(
        self, dataset: str | None = None, columns: Sequence[str] | None = None, *, where: str | None = None,
        rows: Any = None, split: Split | None = None, layer: str | None = "X", allow: Sequence[str] = (),
    ) -> pa.Table:  # fmt: skip
        """The selected cells in ascending order: `feed_index`, then `columns`, or the name and every stored column."""
        query = _query.query(dataset, layer, where, rows, split, allow=allow)
        query.obs.extend(check.texts("columns", columns))
        return fetch(self.connection, query, pb.FetchRequest.OBS, "obs")

    def read(
        self, dataset: str | None = None, *, where: str | None = None, rows: Any = None, names: Any = None,
        split: Split | None = None, genes: Sequence[str] | None = None, layer: str | None = "X",
        obs: Sequence[str] | None = None, modalities: Any = (), allow: Sequence[str] = (),
    ) -> Any:  # fmt: skip
        """The selected cells as AnnData, with var and their names, in the order of `rows` or `names`."""
        from cellfeed._read import read  # It brings in the kernels, and torch where that is installed.

        if obs is None:
            obs = [column["name"] for column in self.describe(dataset)["columns"] if column["name"] not in _UNREAD]
        return read(self.connection, dataset, where, rows, names, split, genes, layer, obs, modalities, allow)

    def var(self, dataset: str | None = None, *, layer: str = "X", allow: Sequence[str] = ()) -> pa.Table:
        """The genes of a layer in order: `feed_gene`, then the stored columns."""
        return fetch(self.connection, _query.query(dataset, layer, allow=allow), pb.FetchRequest.VAR, "var")

    def gene_stats(
        self, dataset: str | None = None, *, layer: str = "X", where: str | None = None, rows: Any = None,
        split: Split | None = None, genes: Sequence[str] | None = None, measured_only: bool = True,
        allow: Sequence[str] = (),
    ) -> pa.Table:  # fmt: skip
        """`gene`, `mean`, `variance` (over n - 1), `detected` and `measured`, the cells that were measured for it.

        The mean and variance are over those cells, or with `measured_only=False` count the others as zeros.
        """
        query = _query.query(dataset, layer, where, rows, split, genes, allow)
        return tables.gene_stats(self._summer(query, ()), check.flag("measured_only", measured_only))

    def highly_variable_genes(
        self, dataset: str | None = None, *, n_top_genes: int = 2000, flavor: str = "seurat_v3",
        batch_key: str | None = None, span: float = 0.3, where: str | None = None, split: Split | None = None,
        layer: str = "X", allow: Sequence[str] = (),
    ) -> pa.Table:  # fmt: skip
        """`gene`, `highly_variable` and scanpy's other columns. A gene is judged on the cells whose source has it."""
        choose = variable_genes.method(flavor, n_top_genes, span)
        by = () if batch_key is None else (check.text("batch_key", batch_key),)
        return choose(self._summer(_query.query(dataset, layer, where, None, split, allow=allow), by))

    def aggregate(
        self, dataset: str | None = None, *, by: str | Sequence[str], preprocess: Any = (), where: str | None = None,
        split: Split | None = None, genes: Sequence[str] | None = None, layer: str = "X", allow: Sequence[str] = (),
    ) -> Any:  # fmt: skip
        """AnnData with each group's means, over the cells whose source has the gene, and `n_cells` in obs."""
        columns, pipeline = tables.check_aggregate(by, preprocess)
        query = _query.query(dataset, layer, where, None, split, genes, allow)
        return tables.aggregate(self._summer(query, columns), pipeline)

    def _summer(self, query: pb.Query, by: Sequence[str]) -> Summer:
        query.layer = query.layer or "X"
        query.labels.extend(by)
        query.allow.append("unmeasured_genes")  # Each gene is judged on the cells that were measured for it.
        query.order.sequential.SetInParent()
        return Summer(self.connection, query, prepare(self.connection, query))
