"""What a matrix's values are, and what can be done with them."""

from collections.abc import Iterator, Sequence

from cellfeed_proto.findings import MATRIX, Finding
from cellfeed_proto.v1 import feed_pb2 as pb

UNKNOWN = ""  # No value was seen.
FRACTIONS = "fractions"  # With no proof of anything else, as SoupX leaves. They are served as counts are.
COUNTS = "counts"
NORMALISED = "normalised"  # Each cell is scaled to one depth.
LOGS = "logs"
SIGNED = "signed"  # Some are negative, as after scaling each gene.

IN_WORDS = {COUNTS: "counts", NORMALISED: "normalised values", LOGS: "logs", SIGNED: "negative values"}
LINEAR = (COUNTS, NORMALISED)  # Enough for whatever rests on the proportions within a cell.


def unfit_values(scales: Sequence[pb.Scale], user: str, fit: tuple[str, ...] = (COUNTS,)) -> Iterator[Finding]:
    """A refusal for each kind of values that `user`, such as a step or a model, cannot take."""
    for scale in scales:
        if scale.kind not in (*fit, FRACTIONS, UNKNOWN):
            cause = f"{user} needs counts, and layer {scale.layer!r} holds {IN_WORDS[scale.kind]}"
            yield Finding("not_counts", cause, _way_to_counts(scale, len(scales) == 1), MATRIX, tuple(scale.sources))


def _way_to_counts(scale: pb.Scale, in_all_sources: bool) -> str:
    if not scale.counts_layer:
        return "no layer there holds counts, so serve files that have them, or do without what needs them"
    layer = scale.counts_layer
    way = f"pass layer={layer!r}" if in_all_sources else f"serve those sources with the option layer = {layer!r}"
    return f"the counts are in {layer!r}, so {way}"
