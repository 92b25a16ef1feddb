"""From Python arguments to a Query."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain, compress
from typing import Any

import numpy as np

from cellfeed import _checks as check
from cellfeed._options import Batches, Grouped, Neighbors, Order, Sequential, Shuffle, Split, Weighted
from cellfeed._sources import given_sources
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

Sources = Sequence[str] | Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class CellSelection:
    """The four arguments that choose cells, as the caller gave them. A cell is selected if it passes them all."""

    sources: Sources = None
    where: str | None = None
    rows: Any = None
    split: Split | None = None

    def keywords(self) -> dict[str, Any]:
        """For a public call."""
        return dict(vars(self))

    def write(self, query: pb.Query) -> None:
        """Checks them, and puts them in a query."""
        sources = given_sources(self.sources)
        sources.pin(query)
        if sources.selected:
            query.selection.sources.extend(sources.selected)
        if self.where is not None:
            where = check.text("where", self.where)
            limits.within("the filter's length", len(where), limits.FILTER_CHARS, "pass row numbers as rows=")
            query.selection.where = where
        if self.rows is not None:
            query.selection.rows = row_numbers(self.rows).tobytes()
        if self.split is not None:
            if not isinstance(self.split, Split):
                raise Error(f"split={short(self.split)} is wrong; give Split(name, parts, by)")
            query.selection.split.CopyFrom(_split_message(self.split))


SELECTION = tuple(entry.name for entry in fields(CellSelection))


def query(dataset: str | None, layer: str | None, cells: CellSelection, genes: Any = None, allow: Any = ()) -> pb.Query:
    result = pb.Query(dataset="" if dataset is None else check.text("dataset", dataset))
    result.allow.extend(check.allowed(allow))
    if layer is not None:
        result.layer = check.text("layer", layer)
    if genes is not None:
        names = check.items("genes", _chosen_genes(genes))
        limits.within("the number of genes", len(names), limits.GENES)
        if not names:
            raise Error("genes is empty; list at least one, or pass None for all")
        result.genes.extend(check.texts("genes", names))
    cells.write(result)
    return result


def _chosen_genes(genes: Any) -> Any:
    """The table of `highly_variable_genes` stands for those that it marks, also as a DataFrame."""
    if not hasattr(genes, "columns"):
        return genes
    if not {"gene", "highly_variable"} <= set(getattr(genes, "column_names", genes.columns)):
        raise Error("genes is a table with no columns 'gene' and 'highly_variable'; give one column of names")
    return list(compress(check.items("genes", genes["gene"]), check.items("genes", genes["highly_variable"])))


def needs_matrix(where: object) -> bool:
    """Whether a filter may be computed from the layer."""
    return bool(re.search(r"feed_(total|detected)|\bshare\s*\(", str(where)))


def _split_message(split: Split) -> pb.Split:
    columns = check.texts("by", split.by)
    message = pb.Split(take=split.name, by=columns, seed=split.seed, missing=split.missing, by_cell=split.by_cell or "")
    for name, part in split.parts.items():
        if isinstance(part, float):
            message.parts.add(name=name, share=part)
        elif part == "rest":
            message.parts.add(name=name, rest=True)
        else:
            message.parts.add(name=name, groups=chain.from_iterable(part) if len(columns) > 1 else part)
    return message


def row_numbers(rows: Any) -> Array:
    limits.within(
        "the number of rows",
        len(rows) if hasattr(rows, "__len__") else 0,
        limits.ROWS,
        "select with where= or obs_file",
    )
    try:
        numbers = np.asarray(rows)
    except ValueError:
        numbers = np.empty(())
    if numbers.ndim == 1 and not len(numbers):
        raise Error("rows is empty; list at least one, or pass None for all")
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        remedy = "pass numpy.flatnonzero(mask)" if numbers.dtype.kind == "b" else "give a list of whole numbers"
        raise Error(f"rows={short(rows)} is not a list of row numbers; {remedy}")
    return numbers.astype("<i8")


def listed_rows(name: str, rows: Any) -> Array:
    """The rows of one batch, as int64 of its own. It may be empty."""
    if hasattr(rows, "detach"):
        rows = rows.cpu()
    limits.within(f"the size of {name}", len(rows) if isinstance(rows, range | list) else 0, limits.BATCH_SIZE)
    try:
        numbers = np.asarray(rows)
    except (ValueError, TypeError):
        numbers = np.empty(())
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        remedy = "give a list of whole numbers"
        if numbers.dtype.kind == "b":
            remedy = "pass numpy.flatnonzero(mask)"
        elif numbers.dtype.kind in "iu" and not numbers.ndim:
            remedy = "make lists of single rows with torch's BatchSampler"
        raise Error(f"{name} is {short(rows)}, not a list of row numbers; {remedy}")
    limits.within(f"the size of {name}", len(numbers), limits.BATCH_SIZE)
    return numbers.astype("<i8")


def set_neighbors(query: pb.Query, neighbors: Neighbors | None) -> None:
    if neighbors is None:
        return
    if not isinstance(neighbors, Neighbors):
        raise Error(f"neighbors={short(neighbors)} is wrong; give Neighbors(obsm=..., k=...) or Neighbors(obsp=...)")
    query.neighbors.CopyFrom(pb.Query.Neighbors(**vars(neighbors)))


def add_fields(query: pb.Query, names: list[str]) -> None:
    """Asks once for each field, such as "obs/donor" or "text/sequence"."""
    for name in dict.fromkeys(names):
        group, _, column = name.partition("/")
        getattr(query, group).append(column)


def set_order(query: pb.Query, order: Order, seed: int) -> None:
    query.order.CopyFrom(_order_message(order))
    if isinstance(order, Shuffle) and order.bucket_by is not None:
        query.order.buckets.by = order.bucket_by
        query.order.buckets.size = order.bucket_size
    query.seed = seed


def _order_message(order: Order) -> pb.Order:
    if isinstance(order, Sequential):
        return pb.Order(sequential=pb.Order.Sequential())
    if isinstance(order, Batches):
        return pb.Order(listed=pb.Order.Listed())
    if isinstance(order, Shuffle):
        if order.block_size == "auto":
            return pb.Order(auto_shuffle=pb.Order.AutoShuffle(window=order.window * (order.window != Shuffle.window)))
        return pb.Order(shuffle=pb.Order.Shuffle(block_size=order.block_size, window=order.window))
    if isinstance(order, Weighted):
        column, shares = (order.weights, None) if isinstance(order.weights, str) else (None, order.weights)
        weighted = pb.Order.Weighted(by=order.by, shares=shares, column=column, cells=order.cells)
        weighted.walk_classes = not order.replace
        return pb.Order(weighted=weighted)
    if not isinstance(order, Grouped):
        kinds = "Shuffle(), Sequential(), Weighted(...), Grouped(...) or Batches(sampler)"
        raise Error(f"order={short(order)} is wrong; give {kinds}")
    grouped = pb.Order.Grouped(by=order.by, size=order.size, drop_short=order.short == "drop")
    if (controls := order.controls) is not None:
        grouped.controls.where = controls.where
        grouped.controls.cross_split = controls.cross_split
        grouped.controls.drop_unmatched = controls.missing == "drop"
        grouped.controls.match.extend(controls.match)
    return pb.Order(grouped=grouped)


def add_modalities(query: pb.Query, modalities: Any) -> None:
    """Names, or a mapping from each name to its features or None."""
    by_name = modalities if isinstance(modalities, Mapping) else dict.fromkeys(check.texts("modalities", modalities))
    for name, features in by_name.items():
        listed = check.texts(f"modalities[{short(name)}]", features)
        if features is not None and not listed:
            raise Error(f"modalities lists no features for {short(name)}; give some, or None for all")
        query.modalities.add(name=check.text("modalities", name), features=listed)
