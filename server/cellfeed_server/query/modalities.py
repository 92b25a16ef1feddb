"""The features that a query gets of a modality, and the cells that lack one."""

import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, some
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset, JoinedLayer
from cellfeed_server.dataset.genes import places, repeated


def choose_features(modality: JoinedLayer, asked: pb.Query.Modality, zero_unknown: bool) -> pa.Array:
    axis, what = modality.axis, f"modality {modality.name!r}"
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


def refuse_unmarked_cells(dataset: Dataset, query: pb.Query, served: list[Array] | None) -> None:
    """A cell that is absent from the modality that is X has an empty row, which only `present` tells from zeros."""
    marked = {modality.name for modality in query.modalities}
    for member, start in zip(dataset.members, dataset.starts.tolist(), strict=False):
        main = member.source.main_modality
        if main is None or main in marked or (present := member.present(main)) is None:
            continue
        own = (rows[slice(*rows.searchsorted([start, start + member.n_cells]))] - start for rows in served or ())
        if served is None or not all(present[rows].all() for rows in own):
            raise Error(
                f"some of the cells of {member.id} are absent from {main!r}, the modality that is X; select the others "
                f"with where= on the column {f'has_{main}'!r}, or have them marked with modalities=[{main!r}]"
            )
