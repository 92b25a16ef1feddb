"""All that the integrations take from a RemoteDataset beyond its public names."""

import copy
from collections.abc import Generator, Iterable
from typing import Any

from cellfeed._batch.assembler import Batch
from cellfeed._dataset import RemoteDataset
from cellfeed._sources import KeptSources
from cellfeed._transport.stats import Stats
from cellfeed_proto.findings import Finding
from cellfeed_proto.v1 import feed_pb2 as pb


def name(stream: RemoteDataset) -> str:
    return stream._name


def option(stream: RemoteDataset, key: str) -> Any:
    """As it was checked. Only the options that a provenance record holds are kept."""
    return stream._options[key]


def sources(stream: RemoteDataset) -> KeptSources:
    return stream._sources


def scales(stream: RemoteDataset) -> list[pb.Scale]:
    return stream._scales


def unknown_labels(stream: RemoteDataset) -> dict[str, list[Any]]:
    """By column, the labels that selected cells have and its vocabulary lacks."""
    return {column.name: column.unknown for column in stream._columns if column.unknown}


def judge(stream: RemoteDataset, findings: Iterable[Finding]) -> None:
    """Refuses or warns, but for the codes that the stream or its server allows."""
    stream._judge(findings)


def allowed(stream: RemoteDataset) -> tuple[str, ...]:
    return stream._allowed


def epoch_length(stream: RemoteDataset) -> int:
    return stream._dealer.length


def rank_and_world(stream: RemoteDataset) -> tuple[int, int]:
    return stream._position.rank()[:2]


def follow(stream: RemoteDataset, trainer: Any) -> None:
    """Takes the rank from a Lightning trainer."""
    stream._position.follow(trainer)


def next_epoch(stream: RemoteDataset) -> int:
    return stream._position.upcoming(-1)[0]


def rewind(stream: RemoteDataset) -> None:
    """Unlike `set_epoch(0)`, this drops a loaded position too."""
    stream._position.load(0, 0, None)


def with_own_position(stream: RemoteDataset) -> RemoteDataset:
    twin = copy.copy(stream)
    twin._position = copy.deepcopy(stream._position)
    return twin


def first_batches(stream: RemoteDataset, count: int) -> Generator[Batch, None, None]:
    """Those of a lone process, so the same on every rank. The position does not move."""
    deal = stream._dealer.deal(0, 1)
    return stream._producer.batches(0, deal, 0, range(min(count, deal.steps)), None, Stats())
