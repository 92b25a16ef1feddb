"""Parts of a query that an older server would pass over without a word. A client first checks that they are known."""

import re
from collections.abc import Callable

from cellfeed_proto.v1 import feed_pb2 as pb

# By the name that a server lists, and that a message shows.
FEATURES: dict[str, Callable[[pb.Query], object]] = {
    "Split(by=[...])": lambda query: query.selection.split.also_by,
    "share(...)": lambda query: re.search(r"\bshare\s*\([\s\[(]*['\"]", query.selection.where),
    "Split(missing=)": lambda query: query.selection.split.HasField("missing"),
    "Weighted(replace=False)": lambda query: query.order.weighted.walk_classes,
    "Shuffle(bucket_by=)": lambda query: query.order.HasField("buckets"),
    "modalities=": lambda query: query.modalities,
    "sources=": lambda query: query.sources,
}


def used_by(query: pb.Query) -> list[str]:
    return [name for name, is_used in FEATURES.items() if is_used(query)]
