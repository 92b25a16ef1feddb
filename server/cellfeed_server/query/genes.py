"""The genes and features that a query asks for, and which of them each source, or study of a Census, has."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, guess, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import places, repeated, text_digest
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import JoinedMatrix
from cellfeed_server.work import Work, slabs

_BYTES_A_GENE = 150  # At the peak of a build.
_SHOWN = 5
_PRESENCE_BYTES_A_GENE = 4_096  # At the peak of a build: two flags for each of about 2,000 datasets.


@dataclass(eq=False)
class GeneChoice:
    names: pa.Array
    digest: str
    prepared: bytes  # A `Prepared` with only `genes`, `sources`, `source_axis` and `measured`.

    @property
    def nbytes(self) -> int:
        return self.names.nbytes + len(self.prepared)


def choose_genes(dataset: Dataset, query: pb.Query, layer_name: str | None, work: Work) -> GeneChoice:
    """It is shared by all queries with one layer and one list of genes."""
    limits.within("the number of genes", len(query.genes), limits.GENES)
    if layer_name is None and (query.layers or query.genes):
        raise Error("layers= and genes= follow the gene axis of layer, which is None; give a layer")
    layer = None if layer_name is None else dataset.layer(layer_name)

    def build() -> GeneChoice:
        names = pa.array([], pa.large_string())
        with BUILDS.turn("matching the genes", _BYTES_A_GENE * len(query.genes), work):
            if layer is not None:
                names = _asked(query, work) if query.genes else layer.axis.names
                limits.within("the size of the genes' names", names.nbytes, limits.MESSAGE_BYTES, "pass genes=")
                if not names.equals(layer.axis.names):
                    _check(layer, names, query.zero_unknown_genes)
            # Serialised messages that are put end to end read as one.
            pieces = [pb.Prepared(genes=names[slab].to_pylist()).SerializeToString() for slab in work.slabs(len(names))]
            pieces.append(_measured(dataset, layer, names, work).SerializeToString())
            return GeneChoice(names, text_digest(names), b"".join(pieces))

    asked = (pb.Query(genes=query.genes[slab]).SerializeToString() for slab in slabs(len(query.genes)))
    return dataset.results.get(
        ("genes", layer_name, digest(*map(digest, asked)), query.zero_unknown_genes), build, work
    )


def _asked(query: pb.Query, work: Work) -> pa.Array:
    return pa.concat_arrays([pa.array(query.genes[slab], pa.large_string()) for slab in work.slabs(len(query.genes))])


def _check(layer: JoinedMatrix, asked: pa.Array, zero_unknown: bool) -> None:
    if len(twice := _listed_twice(asked)):
        raise Error(f"genes lists {_first_few(twice)} more than once; list each gene once")
    own = layer.axis.names
    is_unknown = places(layer.axis.respelled(asked), own) < 0
    known = len(asked) - int(np.count_nonzero(is_unknown))
    if known < len(asked) and (not zero_unknown or not known):
        unknown = asked.filter(is_unknown)
        hint = guess(unknown[0].as_py(), own.to_pylist()) or f"its genes are named like {some(own[:3].to_pylist())}."
        remedy = "Pass unknown_genes='zero' to keep them as zeros" if known else "Check gene_key"
        raise Error(
            f"layer {layer.name.name!r} lacks {len(unknown):,} of the genes: {_first_few(unknown)}; {hint} {remedy}"
        )


def _listed_twice(names: pa.Array) -> pa.Array:
    """By sorting, since a hash table of millions of names takes several times their size."""
    order = pc.sort_indices(names)
    found = []
    for slab in slabs(len(names)):
        ordered = names.take(order[slab.start : slab.stop + 1])
        found.append(ordered[1:].filter(pc.equal(ordered[1:], ordered[:-1])))
    return pa.concat_arrays(found).unique()


def _first_few(names: pa.Array) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return some(names[:_SHOWN].to_pylist(), _SHOWN) + more


def _measured(dataset: Dataset, layer: JoinedMatrix | None, names: pa.Array, work: Work) -> pb.Prepared:
    """Which genes each source has. Sources are in the order of `feed_source`'s labels."""
    members = sorted(dataset.members, key=lambda member: member.id)
    views = [None if layer is None else layer.views.get(member) for member in members]
    marks = [view.genes.digest if view else "" for view in views]
    numbers = {mark: number for number, mark in enumerate(dict.fromkeys(marks))}
    size = len(numbers) * (len(names) // 8)
    limits.within("the size of the table of genes that each source has", size, limits.MESSAGE_BYTES, "list fewer genes")
    prepared = pb.Prepared(sources=[member.id for member in members], source_axis=[numbers[mark] for mark in marks])
    prepared.source_rows.extend(dataset.start_of(one) + cells for one in members for cells in (0, one.n_cells))
    if layer is None:
        prepared.measured.append(b"")
        return prepared
    axis, names = layer.axis, layer.axis.respelled(names)
    columns = np.where(places(names, axis.names) >= 0, places(names, axis.stored), -1)
    for mark in numbers:
        work.check()
        held = layer.held_by(layer.lists[mark]) if mark else np.zeros(len(axis.stored), np.bool_)
        prepared.measured.append(np.packbits(np.append(held, False)[columns]).tobytes())
    return prepared


def choose_features(modality: JoinedMatrix, asked: pb.Query.Modality, zero_unknown: bool) -> pa.Array:
    axis, what = modality.axis, f"modality {modality.name.name!r}"
    limits.within(f"the number of features of {what}", len(asked.features), limits.GENES)
    names = pa.array(list(asked.features), pa.large_string()) if asked.features else axis.names
    if not len(names):
        raise Error(f"no feature of {what} is in every source; join by union")
    if not names.equals(axis.names):
        if twice := repeated(names):
            raise Error(f"modalities lists {some(twice)} more than once for {asked.name!r}; list each feature once")
        unknown = names.filter(places(axis.respelled(names), axis.names) < 0).to_pylist()
        if unknown and (not zero_unknown or len(unknown) == len(names)):
            raise Error(
                f"{what} lacks {len(unknown):,} of the features: {some(unknown)}; its own are named like "
                f"{some(axis.names[:3].to_pylist())}. Correct them, or pass unknown_genes='zero' if it has the rest"
            )
    return names


def presence(dataset: Dataset, query: pb.Query, work: Work) -> Iterator[pa.Table]:
    layer = dataset.layer(query.layer or "X")
    genes = choose_genes(dataset, query, layer.name.name, work)

    def build() -> pa.Table:
        with BUILDS.turn("reading the presence matrix", _PRESENCE_BYTES_A_GENE * len(layer.axis.stored), work):
            return _read_presence(layer, genes.names)

    yield dataset.results.get(("presence", layer.name, genes.digest), build, work)


def _read_presence(layer: JoinedMatrix, genes: pa.Array) -> pa.Table:
    cut, found = layer.axis.cut(genes), dict[str, Array]()
    for member, view in layer.views.items():
        if not member.facts.has_presence:
            continue
        with member.reading():
            assert member.source.presence is not None
            ids, measured = member.source.presence()
        mapping = layer.axis.mapping(view.genes, measured.shape[1])
        columns = np.arange(measured.shape[1]) if mapping is None else mapping
        columns = columns if cut is None else np.append(cut, -1)[columns]
        for name, row in zip(ids, measured, strict=True):
            mask = np.zeros(len(genes) + 1, np.bool_)  # Genes that are left out fall on the last entry.
            mask[columns[row]] = True
            found[name] = found.get(name, 0) | np.packbits(mask[:-1])
    if not found:
        raise Error("no source has a Census's presence matrix; measured says which genes each source has")
    return pa.table({"dataset_id": list(found), "measured": [bits.tobytes() for bits in found.values()]})
