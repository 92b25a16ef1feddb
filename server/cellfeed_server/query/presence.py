"""The genes that each of a Census's datasets measured, on a query's gene axis."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.dataset import Dataset, JoinedLayer
from cellfeed_server.query.gene_choice import choose_genes
from cellfeed_server.work import Work

_BYTES_A_GENE = 4_096  # At the peak of a build: two flags for each of about 2,000 datasets.


@dataclass(eq=False)
class _Table:
    table: pa.Table

    @property
    def nbytes(self) -> int:
        return self.table.nbytes


def presence(dataset: Dataset, query: pb.Query, work: Work) -> Iterator[pa.Table]:
    layer = dataset.layer(query.layer or "X")
    genes = choose_genes(dataset, query, layer.name, work)

    def build() -> _Table:
        with BUILDS.turn("reading the presence matrix", _BYTES_A_GENE * len(layer.axis.stored), work):
            return _Table(_read(layer, genes.names))

    yield dataset.results.get(("presence", layer.name, genes.digest), build, work).table


def _read(layer: JoinedLayer, genes: pa.Array) -> pa.Table:
    cut, found = layer.axis.cut(genes), dict[str, Array]()
    for member in layer.holders:
        if member.source.presence is None:
            continue
        with member.reading():
            ids, measured = member.source.presence()
        mapping = layer.axis.mapping(member.views[layer.name].genes, measured.shape[1])
        columns = np.arange(measured.shape[1]) if mapping is None else mapping
        columns = columns if cut is None else np.append(cut, -1)[columns]
        for name, row in zip(ids, measured, strict=True):
            mask = np.zeros(len(genes) + 1, np.bool_)  # Genes that are left out fall on the last entry.
            mask[columns[row]] = True
            found[name] = found.get(name, 0) | np.packbits(mask[:-1])
    if not found:
        raise Error("no source has a Census's presence matrix; measured says which genes each source has")
    return pa.table({"dataset_id": list(found), "measured": [bits.tobytes() for bits in found.values()]})
