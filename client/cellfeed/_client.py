"""Questions about what a server holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from cellfeed import _checks as check
from cellfeed import _query, _summaries
from cellfeed._connection import Address, Connection, connection_of
from cellfeed._description import Description
from cellfeed._options import Split
from cellfeed._query import CellSelection, Sources
from cellfeed._sources import given_sources
from cellfeed._summaries import Summer
from cellfeed._transport import calls
from cellfeed._transport.calls import fetch, prepare
from cellfeed._transport.endpoints import Endpoint
from cellfeed._variable_genes import variable_genes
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

    def describe(self, dataset: str | None = None) -> Description:
        """A dataset's sources, layers, columns and findings, as `cellfeed describe --json` prints them.

        It is a dict that shows itself as tables. Only then is the server asked to count the labels.
        """
        request = pb.DescribeRequest(dataset=_query.query(dataset, None, CellSelection()).dataset)
        found = calls.ask_any(self.connection, partial(self._ask, "Describe", request, pb.DescribeResponse))
        return Description(found, partial(self._count_labels, found["name"]))

    def _count_labels(self, dataset: str, columns: list[str]) -> pa.Table:
        request = pb.FetchRequest(
            query=pb.Query(dataset=dataset, labels=columns, allow=CODES), table=pb.FetchRequest.COUNTS
        )
        return fetch(replace(self.connection, retry_for=0), request, "counting labels")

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

        `feed_index` is a cell's row in the served dataset. Labels come as dictionaries, which pandas makes categorical.
        `layer` is what `feed_total` and the like are taken from.
        """
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), allow=allow)
        query.obs.extend(check.texts("columns", columns))
        return fetch(self.connection, pb.FetchRequest(query=query), "obs", for_user=True)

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
        obsm: Sequence[str] = (),
        modalities: Any = (),
        sample: int | None = None,
        stratify: str | Sequence[str] | None = None,
        seed: int = 0,
        allow: Sequence[str] = (),
    ) -> Any:
        """The selected cells as AnnData, with var and their names, in the order of `rows` or `names`, or as stored.

        Values keep their stored type. `obs` defaults to the stored columns and `feed_source`. `modalities` go to obsm.
        A result that would be too large is refused.

        `sample` draws that many of the selected cells, or all if there are fewer. With `stratify`, the labels of those
        columns keep their shares, and each gets a cell if there are enough.
        """
        from cellfeed._read import CellSample, Reading  # It brings in the kernels, and torch where that is installed.

        cells = CellSelection(sources, where, rows, split)
        drawn = CellSample.of(sample, stratify, seed)
        obs = self._stored_columns(dataset, sources) if obs is None else obs
        return Reading(self.connection, dataset, layer, genes, obs, obsm, modalities, allow).read(cells, names, drawn)

    def _stored_columns(self, dataset: str | None, sources: Sources) -> list[str]:
        return [name for name in column_names(self, dataset, sources) if name not in _UNREAD]

    def var(
        self, dataset: str | None = None, *, sources: Sources = None, layer: str = "X", allow: Sequence[str] = ()
    ) -> pa.Table:
        """The genes of a layer in order: `feed_gene`, then the stored columns. Only a state's `sources` change them."""
        query = _query.query(dataset, layer, CellSelection(sources), allow=allow)
        return fetch(self.connection, pb.FetchRequest(query=query, table=pb.FetchRequest.VAR), "var")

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
        preprocess: Any = (),
        nonzero_median: bool = False,
        allow: Sequence[str] = (),
    ) -> pa.Table:
        """`gene`, `mean`, `variance` (over n - 1), `detected` and `measured`, the cells that were measured for it.

        The mean and variance are over those cells, or with `measured_only=False` count the others as zeros.
        `preprocess` may hold `Normalize` and `Log1p`. `nonzero_median` adds that column, to within 1%, for two more
        passes. After `Normalize()`, it has Geneformer's medians.
        """
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), genes, allow)
        options = check.flag("measured_only", measured_only), check.flag("nonzero_median", nonzero_median)
        pipeline = _summaries.scaling(preprocess, "gene_stats")
        return _summaries.gene_stats(self._summer(query, ()), pipeline, *options)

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
        choose = variable_genes(flavor, n_top_genes, span)
        by = () if batch_key is None else (check.text("batch_key", batch_key),)
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), allow=allow)
        return choose(self._summer(query, by))

    def aggregate(
        self,
        dataset: str | None = None,
        *,
        by: str | Sequence[str] = (),
        func: str | Sequence[str] | None = None,
        preprocess: Any = (),
        sources: Sources = None,
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        genes: Sequence[str] | None = None,
        layer: str = "X",
        allow: Sequence[str] = (),
    ) -> Any:
        """AnnData with a row for each group, which is a value of each `by` column, and `n_cells` in obs.

        `X` has the means. Or `func` lists any of "sum", "mean", "var" and "count_nonzero", each of which is a layer.
        They are over the cells whose source has the gene, which the layer `measured` counts. `preprocess` may hold
        `Normalize` and `Log1p`, which apply to each cell.
        """
        columns, functions = _summaries.check_aggregate(by, func)
        pipeline = _summaries.scaling(preprocess, "aggregate")
        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), genes, allow)
        return _summaries.aggregate(self._summer(query, columns), pipeline, functions)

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
    request = pb.FetchRequest(query=_query.query(dataset, None, first_cell, allow=CODES))
    stored = fetch(client.connection, request, "obs")
    return [name for name in names if name in (*stored.column_names, "feed_source", *_UNREAD)]
