"""Questions about what a server holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from cellfeed import _checks as check
from cellfeed import _query, _summaries
from cellfeed._connection import Address, Connection, connection_of
from cellfeed._options import Split
from cellfeed._query import CellSelection, Sources
from cellfeed._sources import given_sources
from cellfeed._summaries import Summer
from cellfeed._transport import calls
from cellfeed._transport.calls import fetch, prepare
from cellfeed._transport.endpoints import Endpoint
from cellfeed_proto.channel import plain
from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import CODES
from cellfeed_proto.v1 import feed_pb2 as pb

_UNREAD = ("feed_name", "feed_total", "feed_detected")  # The first is the index, and the others cost a pass.


def connect(address: Address) -> "Client":
    """A client for the server at `address`, once it has answered: "host:port", a list of replicas, or a Connection."""
    return Client(connection_of(address))


class Client:
    """Holds no socket between calls, so it needs no closing. Any `dataset` may be left out if the server has one.

    `sources`, `where`, `rows` and `split` select cells as they do for RemoteDataset, and `allow` is as it is there.
    """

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
        """Each dataset's `name`, `n_cells`, `n_genes`, `n_sources` and `fingerprint`."""

        def ask(endpoint: Endpoint) -> list[dict[str, Any]]:
            answer = self._ask("List", pb.ListRequest(), pb.ListResponse, endpoint)
            calls.check_protocol(endpoint, answer["protocol"])
            return answer["datasets"]

        return calls.ask_any(self.connection, ask)

    def describe(self, dataset: str | None = None) -> dict[str, Any]:
        """A dataset's sources, layers, columns and findings, as `cellfeed describe --json` prints them."""
        request = pb.DescribeRequest(dataset=_query.query(dataset, None, CellSelection()).dataset)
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
        self,
        dataset: str | None = None,
        columns: Sequence[str] | None = None,
        *,
        sources: Sources = None,
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        layer: str | None = "X",
        allow: Sequence[str] = (),
    ) -> pa.Table:
        """The selected cells in ascending order: `feed_index`, then `columns`, or the name and every stored column.

        `feed_index` is a cell's row in the served dataset. `layer` is what `feed_total` and the like are taken from.
        """
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), allow=allow)
        query.obs.extend(check.texts("columns", columns))
        return fetch(self.connection, query, pb.FetchRequest.OBS, "obs", for_user=True)

    def read(
        self,
        dataset: str | None = None,
        *,
        sources: Sources = None,
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        names: Any = None,
        genes: Sequence[str] | None = None,
        layer: str | None = "X",
        obs: Sequence[str] | None = None,
        modalities: Any = (),
        allow: Sequence[str] = (),
    ) -> Any:
        """The selected cells as AnnData, with var and their names, in the order of `rows` or `names`, or as stored.

        Values keep their stored type. `obs` defaults to the stored columns and `feed_source`. `modalities` go to obsm.
        A result that would be too large is refused.
        """
        from cellfeed._read import Reading  # It brings in the kernels, and torch where that is installed.

        cells = CellSelection(sources, where, rows, split)
        obs = self._stored_columns(dataset, sources) if obs is None else obs
        return Reading(self.connection, dataset, layer, genes, obs, modalities, allow).read(cells, names)

    def _stored_columns(self, dataset: str | None, sources: Sources) -> list[str]:
        return [name for name in column_names(self, dataset, sources) if name not in _UNREAD]

    def var(
        self, dataset: str | None = None, *, sources: Sources = None, layer: str = "X", allow: Sequence[str] = ()
    ) -> pa.Table:
        """The genes of a layer in order: `feed_gene`, then the stored columns. Only a state's `sources` change them."""
        query = _query.query(dataset, layer, CellSelection(sources), allow=allow)
        return fetch(self.connection, query, pb.FetchRequest.VAR, "var")

    def gene_stats(
        self,
        dataset: str | None = None,
        *,
        sources: Sources = None,
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        layer: str = "X",
        genes: Sequence[str] | None = None,
        measured_only: bool = True,
        allow: Sequence[str] = (),
    ) -> pa.Table:
        """`gene`, `mean`, `variance` (over n - 1), `detected` and `measured`, the cells that were measured for it.

        The mean and variance are over those cells, or with `measured_only=False` count the others as zeros.
        """
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), genes, allow)
        return _summaries.gene_stats(self._summer(query, ()), check.flag("measured_only", measured_only))

    def highly_variable_genes(
        self,
        dataset: str | None = None,
        *,
        n_top_genes: int = 2000,
        flavor: str = "seurat_v3",
        batch_key: str | None = None,
        span: float = 0.3,
        sources: Sources = None,
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        layer: str = "X",
        allow: Sequence[str] = (),
    ) -> pa.Table:
        """`gene`, `highly_variable` and scanpy's other columns. A gene is judged on the cells whose source has it.

        `flavor` is "seurat_v3", which needs counts, or "seurat", which normalises counts and takes logs as they are.
        """
        choose = _summaries.variable_genes(flavor, n_top_genes, span)
        by = () if batch_key is None else (check.text("batch_key", batch_key),)
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), allow=allow)
        return choose(self._summer(query, by))

    def aggregate(
        self,
        dataset: str | None = None,
        *,
        by: str | Sequence[str],
        preprocess: Any = (),
        sources: Sources = None,
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        genes: Sequence[str] | None = None,
        layer: str = "X",
        allow: Sequence[str] = (),
    ) -> Any:
        """AnnData with each group's means, over the cells whose source has the gene, and `n_cells` in obs.

        A group is a value of each `by` column. `preprocess` may hold `Normalize` and `Log1p`, which apply to each cell.
        """
        columns, pipeline = _summaries.check_aggregate(by, preprocess)
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), genes, allow)
        return _summaries.aggregate(self._summer(query, columns), pipeline)

    def _summer(self, query: pb.Query, by: Sequence[str]) -> Summer:
        query.layer = query.layer or "X"
        query.labels.extend(by)
        query.allow.append("unmeasured_genes")  # Each gene is judged on the cells that were measured for it.
        query.order.sequential.SetInParent()
        return Summer(self.connection, query, prepare(self.connection, query))


def column_names(client: Client, dataset: str | None, sources: Sources) -> list[str]:
    """Those of the served dataset, less any that only sources beyond a state's have."""
    about = client.describe(dataset)
    names = [column["name"] for column in about["columns"]]
    kept = given_sources(sources)
    if not kept.ids or set(kept.ids) == {source["id"] for source in about["sources"]}:
        return names
    first_cell = CellSelection(replace(kept, selected=()).saved(), rows=[0])
    stored = fetch(client.connection, _query.query(dataset, None, first_cell, allow=CODES), pb.FetchRequest.OBS, "obs")
    return [name for name in names if name in (*stored.column_names, "feed_source", *_UNREAD)]
