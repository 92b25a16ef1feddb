"""A source's modalities: matrices of its cells, each on its own features."""

import numpy as np
import pyarrow as pa

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text, text_digest
from cellfeed_server.catalog.features import TENX_TYPES, Genes, among, feature_types, of_other_genomes
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.base import SourceTable


def typed_features(var: SourceTable, served: Genes, spec: SourceSpec, known: dict[str, Genes]) -> dict[str, Genes]:
    """The features of each 10x type in X's var. `served` are X's own."""
    types = feature_types(var)
    kinds = [] if types is None else types.unique().drop_null().to_pylist()
    if types is None or TENX_TYPES.isdisjoint(kinds):
        return {}
    if len(kinds) == 1 and not types.null_count:
        return {kinds[0]: served}
    wanted = ~of_other_genomes(var, spec)
    chosen = {kind: np.flatnonzero(among(types, [kind]) & wanted) for kind in kinds}
    return {kind: named_features(var, kept, spec, known) for kind, kept in chosen.items() if len(kept)}


def named_features(var: SourceTable, kept: Array | None, spec: SourceSpec, known: dict[str, Genes]) -> Genes:
    """Named by `gene_key` where that has a value for each of them. Antibodies often have no gene id."""

    def read(column: str | None) -> pa.Array:
        names = as_text(var.read(column, 0, var.length).array)
        return names if kept is None else names.take(kept)

    names = read(spec.gene_key if spec.gene_key in var.columns else None)
    names = read(None).fill_null("") if names.null_count else names
    mark = digest(text_digest(names), "" if kept is None else kept, str(var.length))
    return known.setdefault(mark, Genes(names, kept, mark))
