"""Refuses training and evaluation datasets that share cells."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from cellfeed._epochs.callers import running_trainer
from cellfeed._internals import Internals, internals
from cellfeed._transport.calls import count_shared
from cellfeed_proto.errors import Error
from cellfeed_proto.findings import Finding
from cellfeed_proto.v1 import feed_pb2 as pb

_RULE = ("parts", "by", "seed", "by_cell")  # Of a split.
_compared_in_fit: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()  # By training stream.


def overlap(training: Any, evaluation: Any, names: str, or_else: str = "") -> Iterator[Finding]:
    """A refusal if two RemoteDatasets, which the message calls `names`, share cells and neither allows it.

    Two that both take all of one dataset claim to hold nothing out, and pass.
    """
    train = internals(training)
    other = internals(evaluation)
    same_data = train.name == other.name and train.fingerprint == other.fingerprint
    selects_cells = any(side.query().selection.ByteSize() for side in (train, other))
    allowed = "overlapping_streams" in (*train.allowed, *other.allowed)
    if (selects_cells or not same_data) and not allowed and (shared := _count(train, other, controls=True)):
        yield Finding("overlapping_streams", *_explained(train, other, f"{names} share {shared:,} cells", or_else))


def refuse_overlap_in_fit(stream: Any) -> None:
    """If Lightning's `fit` is about to iterate `stream`, compares its training and validation streams, once."""
    trainer = running_trainer()
    if trainer is None or trainer.state.fn != "fit" or not trainer.enable_validation:
        return
    # Lightning sets each side up only when it first needs it, and until then has just what `fit` was given.
    fit = trainer.fit_loop
    validation = trainer.fit_loop.epoch_loop.val_loop
    for train in _streams_in([trainer.train_dataloader, fit._data_source.instance], stream):
        compared = _compared_in_fit.setdefault(train, WeakSet())
        for other in _streams_in([trainer.val_dataloaders, validation._data_source.instance], stream):
            if other not in compared:
                internals(train).judge(overlap(train, other, "training and validation"))
                compared.add(other)


def _streams_in(loaders: Any, like: Any) -> Iterator[Any]:
    loaders = getattr(loaders, "iterables", loaders)  # Of a CombinedLoader.
    if isinstance(loaders, Mapping | list | tuple):
        for loader in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _streams_in(loader, like)
    elif isinstance(stream := getattr(loaders, "dataset", loaders), type(like)):
        yield stream


def _count(train: Internals, other: Internals, controls: bool) -> int:
    """Of two servers, either may have all of the other's sources, which their marks find under any dataset's name."""
    if train.connection == other.connection:
        return count_shared(train.connection, _query_of(train, controls), _query_of(other, controls))
    for host, guest in ((train, other), (other, train)):
        own = _query_of(host, controls)
        for foreign in _queries_abroad(guest, controls):
            for dataset in dict.fromkeys([guest.name, host.name]):
                foreign.dataset = dataset
                with suppress(Error):  # This server lacks that dataset, or some of its sources or columns.
                    return count_shared(host.connection, own, foreign)
    return 0


def _query_of(side: Internals, controls: bool) -> pb.Query:
    """Controls and neighbours under `cross_split` are shared on purpose, and so are never counted."""
    query = side.query()
    if query.order.grouped.HasField("controls") and (query.order.grouped.controls.cross_split or not controls):
        query.order.grouped.ClearField("controls")
    if query.neighbors.cross_split or not controls:
        query.ClearField("neighbors")
    return query


def _queries_abroad(side: Internals, controls: bool) -> Iterator[pb.Query]:
    """Another server needs only the sources that a list selects, unless row numbers count through the others."""
    yield _query_of(side, controls)
    query = _query_of(side, controls)
    if query.selection.sources and not query.selection.HasField("rows"):
        side.sources.only_selected().pin(query)
        query.selection.ClearField("sources")
        query.zero_unknown_genes = True
        if query.kept_sources:
            yield query


def _explained(train: Internals, other: Internals, cause: str, or_else: str) -> tuple[str, str]:
    """The cause in full, and its remedy."""
    if not _count(train, other, controls=False):
        has_neighbors = any(_query_of(side, controls=True).HasField("neighbors") for side in (train, other))
        kind = "Neighbors" if has_neighbors else "Controls"
        remedy = f"give each side its own with split=, or pass {kind}(cross_split=True) to share them"
        return f"{cause}, as {kind.lower()}", remedy
    one = train.options["split"]
    two = other.options["split"]
    unlike = [name for name in _RULE if one and two and getattr(one, name) != getattr(two, name)]
    if unlike:
        return f"{cause}, since their splits differ in {' and '.join(unlike)}", "let them differ only in name"
    if any(side.query().order.HasField("listed") for side in (train, other)):
        cause += ", since a sampler may name any selected cell"
        or_else = f", or its own rows={or_else}"
    return cause, f"give each its own part of one Split, or filters that exclude each other{or_else}"
