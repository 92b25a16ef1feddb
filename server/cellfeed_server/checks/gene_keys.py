"""The var columns that could name a source's genes, and which of them agree best between sources."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import Error, Unavailable
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text
from cellfeed_server.catalog.record import View
from cellfeed_server.dataset.genes import are_positions
from cellfeed_server.dataset.members import Member

INDEX = "_index"
_LEAST_DISTINCT = 0.8  # A few symbols repeat. Chromosomes and biotypes nearly all do.
_LEAST_GAIN = 0.05  # In overlap, for another key to be worth the change.
_REFERENCES = 16  # So many gene tables are tried as the one that the others should match.


class SharedVar(NamedTuple):
    """Sources with the same gene names, options and var columns are taken to have the same var."""

    members: list[Member]
    key: str  # The one in use.
    names: dict[str, pa.Array]  # By each key that could be used.


class KeyChoice(NamedTuple):
    key: str
    overlap: float  # With the reference names.


def gene_tables(views: Iterable[tuple[Member, View]], limit: int) -> list[SharedVar]:
    """Only the `limit` tables that most sources share are read."""
    alike: dict[tuple[object, ...], list[tuple[Member, View]]] = {}
    for member, view in views:
        kind = (view.genes.digest, member.spec.gene_key, member.spec.gene_map, *_usable_columns(member, view))
        alike.setdefault(kind, []).append((member, view))
    return [
        SharedVar([member for member, _ in group], group[0][0].spec.gene_key or INDEX, possible_names(*group[0]))
        for group in sorted(alike.values(), key=len, reverse=True)[:limit]
    ]


def _usable_columns(member: Member, view: View) -> list[str]:
    """A key must be in the var of every layer. Only raw may lack it, and X if `view` is to replace it."""
    others = {other.var_columns for name, other in member.layers.items() if name not in ("X", "raw")}
    return [column for column in view.var_columns if all(column in columns for columns in others)]


def possible_names(member: Member, view: View) -> dict[str, pa.Array]:
    found = {}
    with member.reading(), member.source.session():
        for key in (INDEX, *_usable_columns(member, view)):
            try:
                with member.reading():
                    values = view.var.read(None if key == INDEX else key, 0, view.var.length).array
            except Unavailable:
                raise
            except Error:
                continue  # A column that cannot be read is no key.
            if key == INDEX or _could_hold_names(key, values.type):
                names = as_text(values if view.genes.kept is None else values.take(view.genes.kept))
                if _tell_genes_apart(names):
                    found[key] = names
    return found


def _could_hold_names(column: str, kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return is_text or (pa.types.is_integer(kind) and "entrez" in column.lower())


def _tell_genes_apart(names: pa.Array) -> bool:
    if not len(names) or names.null_count or are_positions(names):
        return False
    return len(pc.unique(names)) >= _LEAST_DISTINCT * len(names)


def best_keys(tables: list[SharedVar]) -> list[KeyChoice]:
    """Tries each key of the first tables as the reference, and takes the one that all tables can match best.

    Every table must have a possible key.
    """
    if not tables:
        return []
    encoded = pa.chunked_array(names for table in tables for names in table.names.values()).dictionary_encode()
    chunks = iter(encoded.chunks)
    codes = [{key: pc.unique(next(chunks).indices).to_numpy() for key in table.names} for table in tables]

    def choices(reference: Array) -> list[KeyChoice]:
        held = np.zeros(len(encoded.chunks[-1].dictionary), np.bool_)
        held[reference] = True
        return [_best_key(table, own, held, len(reference)) for table, own in zip(tables, codes, strict=True)]

    tries = (choices(reference) for own in codes[:_REFERENCES] for reference in own.values())
    return max(tries, key=lambda chosen: sum(map(_merit, tables, chosen)))


def _best_key(table: SharedVar, codes: dict[str, Array], held: Array, n_held: int) -> KeyChoice:
    options = (KeyChoice(key, np.count_nonzero(held[own]) / min(len(own), n_held)) for key, own in codes.items())
    return max(options, key=lambda choice: _merit(table, choice))


def _merit(table: SharedVar, choice: KeyChoice) -> float:
    return choice.overlap - (_LEAST_GAIN if choice.key != table.key else 0)
