"""What a layer's values are in each source, and whether they can share a batch."""

from collections.abc import Iterable, Iterator

import numpy as np

from cellfeed_proto.findings import MATRIX, Finding, Subject
from cellfeed_proto.scales import COUNTS, FRACTIONS, IN_WORDS, LOGS, NORMALISED, SIGNED, UNKNOWN
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.catalog.record import View
from cellfeed_server.catalog.survey import LARGEST_LOG, Judgement, judge_rows
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import JoinedMatrix
from cellfeed_server.dataset.members import Member
from cellfeed_server.store import packing
from cellfeed_server.work import Work

_PARTS_OF_COUNTS = ("spliced", "unspliced", "ambiguous", "spanning")  # RNA velocity's layers.
_JUDGED_ROWS = 16
_MOST_PASSES = 256  # Sources that are read whole for their rows, before the first batch.


def scales(
    dataset: Dataset, layer: str, members: Iterable[Member], work: Work, largest_pass: float = np.inf
) -> list[pb.Scale]:
    """Where a sample has fractions but no whole rows, some are read, if the source has at most `largest_pass` entries.

    A stream of such a source takes that pass anyway.
    """
    groups: dict[tuple[Judgement, str], list[str]] = {}
    matrix = dataset.layer(layer)
    passes = 0
    for member in members:
        if (view := matrix.views.get(member)) is None:
            continue
        judged = _as_sampled(member, view)
        if judged.kind is None and passes < _MOST_PASSES and (view.facts.stored or 0) <= largest_pass:
            judged = _from_rows(dataset, matrix, member, work)
            passes += 1
        other = counts_layer(member) if judged.kind in (NORMALISED, LOGS, SIGNED) else None
        groups.setdefault((judged, other or ""), []).append(member.id)
    return [
        pb.Scale(layer=layer, sources=ids, counts_layer=other, **judged._asdict())
        for (judged, other), ids in groups.items()
    ]


def _as_sampled(member: Member, view: View) -> Judgement:
    """Files keep saying that X is logs after counts are put back, so the values must agree."""
    sample = view.sample
    is_said = member.facts.said_log_base and Subject("layer", "X") in view.stored_as
    if is_said and sample.scale in (None, FRACTIONS) and sample.most < LARGEST_LOG:
        return Judgement(LOGS, member.facts.said_log_base)
    return Judgement(sample.scale, sample.base, sample.total)


def _from_rows(dataset: Dataset, layer: JoinedMatrix, member: Member, work: Work) -> Judgement:
    def judge() -> Judgement:
        rows = dataset.start_of(member) + np.arange(min(member.n_cells, _JUDGED_ROWS))
        cells = []
        for records in dataset.store.scan(dataset.matrix_track(layer), rows, work.stop):
            indptr, _, values = packing.unpack(records, len(layer.axis.stored), layer.dtype)
            cells += np.split(values, indptr[1:-1])
        return judge_rows(cells)

    return dataset.results.fact(("scale", layer.name, member.id), judge, work)


def counts_layer(member: Member) -> str | None:
    """The likeliest of its layers to hold the counts."""
    found = [name for name, view in member.layers.items() if view.sample.scale == COUNTS]
    found += [
        name for name, view in member.layers.items() if name == "counts" and view.sample.scale in (None, FRACTIONS)
    ]
    whole = (name for name in found if name not in _PARTS_OF_COUNTS)
    return min(whole, key=lambda name: (name != "counts", "count" not in name.lower(), name != "raw"), default=None)


def better_layer(member: Member, main: View | None) -> str | None:
    """The layer to serve as X, if `main`, its X now, does not hold whole counts and that one does."""
    if main is not None and main.sample.counts is not False:
        return None
    return None if (layer := counts_layer(member)) == "X" else layer


def mixed(found: list[pb.Scale]) -> Iterator[Finding]:
    """Names the sources that do not hold counts."""
    known = [scale for scale in found if scale.kind != UNKNOWN]
    for scale in known:
        others = dict.fromkeys(_in_words(other) for other in known if _differ(scale, other))
        if others and scale.kind not in (COUNTS, FRACTIONS):
            cause = f"layer {scale.layer!r} holds {_in_words(scale)} there, and {' and '.join(others)} in other sources"
            if scale.counts_layer:
                remedy = f"serve those sources with the option layer = {scale.counts_layer!r}, which has their counts"
            else:
                remedy = "no layer there holds counts, so do not serve those sources, or filter them out by feed_source"
            yield Finding("mixed_scales", cause, remedy, MATRIX, tuple(scale.sources))


def _differ(one: pb.Scale, other: pb.Scale) -> bool:
    """A base or a total of 0 is not known."""
    kinds = {COUNTS if scale.kind == FRACTIONS else scale.kind for scale in (one, other)}
    return len(kinds) > 1 or len({one.base, other.base} - {0}) > 1 or len({one.total, other.total} - {0}) > 1


def _in_words(scale: pb.Scale) -> str:
    words = IN_WORDS.get(scale.kind, IN_WORDS[COUNTS])
    if scale.base in (2, 10):
        words += f" to base {scale.base:g}"
    return f"{words} (of {scale.total:,.0f} a cell)" if scale.total else words


def mixed_in_modality(name: str, members: list[Member]) -> Iterator[Finding]:
    kinds = {member.id: member.modalities[name].sample.scale for member in members if name in member.modalities}
    proven = {source: kind for source, kind in kinds.items() if kind not in (None, UNKNOWN, FRACTIONS)}
    if len(set(proven.values())) > 1:
        yield Finding(
            "mixed_scales",
            f"modality {name!r} does not hold counts there, and is on another scale in other sources",
            "point each source at its counts with the option layer",
            Subject("modality", name),
            tuple(source for source, kind in proven.items() if kind != COUNTS),
        )


def counts_elsewhere(found: list[pb.Scale]) -> Iterator[Finding]:
    for scale in found:
        if scale.counts_layer:
            cause = f"the counts are in {scale.counts_layer!r}, and X holds {IN_WORDS[scale.kind]}"
            remedy = f"to serve them as X, set layer = {scale.counts_layer!r}"
            yield Finding("counts_elsewhere", cause, remedy, MATRIX, tuple(scale.sources))
