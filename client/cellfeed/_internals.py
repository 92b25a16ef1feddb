"""All that the rest of the package takes from a RemoteDataset beyond its public names."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cellfeed import _checks as check
from cellfeed._batch.assembler import Batch
from cellfeed._batch.producer import BatchProducer, Listed
from cellfeed._connection import Connection
from cellfeed._deal import Dealer
from cellfeed._epochs.position import EpochPosition
from cellfeed._epochs.sampler import SamplerDealer
from cellfeed._sources import KeptSources
from cellfeed._transport.stats import Stats
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

_TRIAL_CELLS = 8


@dataclass(frozen=True)
class Internals:
    options: Mapping[str, Any]  # As they were checked. Only those that a provenance record holds.
    sources: KeptSources
    fingerprint: str
    n_cells: int
    allowed: tuple[str, ...]  # By the dataset or its server.
    scales: list[pb.Scale]
    unknown_labels: Mapping[str, list[Any]]  # By column, those that selected cells have and its vocabulary lacks.
    position: EpochPosition
    _producer: BatchProducer

    @property
    def name(self) -> str:
        return self._producer.name

    @property
    def connection(self) -> Connection:
        return self._producer.connection

    @property
    def epoch_cells(self) -> int:
        """Under the caller's own sampler, the selected cells stand for them."""
        dealer = self.position.dealer
        return self.n_cells if isinstance(dealer, SamplerDealer) else dealer.length

    @property
    def fields_digest(self) -> str:
        """Of its genes, and of the columns, joined arrays and graph that its batches hold."""
        return pb.StreamRequest.FromString(self._producer.request).digests["fields"]

    def query(self) -> pb.Query:
        """A copy, kept to the sources that were served when the dataset was made."""
        query = pb.StreamRequest.FromString(self._producer.request).query
        self.sources.pin(query)
        return query

    def judge(self, findings: Iterable[Finding]) -> None:
        """Refuses or warns, but for the codes that are allowed."""
        check.judge(findings, self.allowed, self.name)

    def first_batches(self, count: int) -> Generator[Batch, None, None]:
        """Those of a lone process, so the same on every rank. The position does not move."""
        dealer = self.position.dealer
        if isinstance(dealer, SamplerDealer):  # Asking the sampler might move it, so the first cells stand in.
            dealer = Dealer(self.name, self.n_cells, _TRIAL_CELLS, 1, False, False, False)
        deal = dealer.deal(0, 1)
        return self._producer.batches(0, deal, 0, range(min(count, deal.steps)), None, Stats())

    def batches_of(self, lists: Iterator[Array]) -> Generator[Any, None, None]:
        """As `take` would give them in epoch 0, but fetched ahead. The position does not move."""
        return self._producer.listed(0, (Listed(rows, None) for rows in lists), None, Stats())


def internals(dataset: Any) -> Internals:
    """Of a RemoteDataset."""
    return dataset._internals
