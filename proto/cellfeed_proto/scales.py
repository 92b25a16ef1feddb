"""What a matrix's values are, and what can be done with them."""

from collections.abc import Iterable, Iterator

from cellfeed_proto.findings import MATRIX, Finding
from cellfeed_proto.v1 import feed_pb2 as pb

UNKNOWN = ""  # Nothing is proven, as of the fractions that SoupX leaves. It is served as counts are.
COUNTS = "counts"
NORMALISED = "normalised"  # Each cell is scaled to one depth.
LOGS = "logs"
SIGNED = "signed"  # Some are negative, as after scaling each gene.

IN_WORDS = {COUNTS: "counts", NORMALISED: "normalised values", LOGS: "logs", SIGNED: "negative values"}
LINEAR = (COUNTS, NORMALISED)  # Enough for whatever rests on the proportions within a cell.


def unfit_values(scales: Iterable[pb.Scale], user: str, fit: tuple[str, ...] = (COUNTS,)) -> Iterator[Finding]:
    """A refusal for each kind of values that `user`, such as a step or a model, cannot take."""
    for scale in scales:
        if scale.kind not in (*fit, UNKNOWN):
            cause = f"{user} needs counts, and layer {scale.layer!r} holds {IN_WORDS[scale.kind]}"
            yield Finding("not_counts", cause, way_to_counts(scale), MATRIX, tuple(scale.sources))


def way_to_counts(scale: pb.Scale) -> str:
    if not scale.counts_layer:
        return "no layer there holds counts, so serve files that have them, or do without what needs them"
    return f"the counts are in {scale.counts_layer!r}, so pass layer={scale.counts_layer!r} or serve with that option"
