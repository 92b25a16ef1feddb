"""What a dataset holds, and what is wrong with it."""

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, Unavailable, some
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.columns import common_type, is_number
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import repeated
from cellfeed_server.dataset.obs import BUILT_IN
from cellfeed_server.dataset.work import Work
from cellfeed_server.query import cautions
from cellfeed_server.query.matches import matches

_PROBED_SOURCES = 16
_PROBED_CELLS = 10_000


def describe(dataset: Dataset) -> pb.DescribeResponse:
    result = pb.DescribeResponse(
        name=dataset.name, n_cells=dataset.n_cells, n_genes=dataset.n_genes, fingerprint=dataset.fingerprint
    )
    warnings = list(cautions.about_same_cells(dataset, dataset.members, Work()))
    for name, layer in dataset.layers.items():
        kinds = {member.views[name].sample.counts for member in layer.holders} - {None}
        result.layers.add(
            name=name,
            n_genes=len(layer.axis.names),
            dtype=layer.dtype.name,
            values="mixed" if len(kinds) > 1 else "not counts" if False in kinds else "counts",
            cache_bytes=dataset.matrix_track(name).total_bytes,
        )
        warnings += cautions.about_layer(dataset, name, dataset.members)
        if lacking := [member.id for member in dataset.members if name not in member.views]:
            warnings.append(f"layer {name!r} is missing in {some(lacking)}")
        if name == "X" and layer.axis.identical and (twice := repeated(layer.axis.names)):
            warnings.append(f"several columns are named {some(twice)}; they stay apart unless genes= asks for them")
    for name, modality in dataset.modalities.items():
        n_cells = np.count_nonzero(dataset.present(name, Work()))
        result.modalities.add(
            name=name, n_features=len(modality.axis.names), dtype=modality.dtype.name, n_cells=n_cells
        )
    for name in dataset.obsm_names:
        try:
            dtype, shape = dataset.array_type(name)
            result.obsm.add(name=name, dtype=dtype.name, shape=shape)
        except Error as error:
            warnings.append(str(error))
    _columns(dataset, result, warnings)

    main = "X" if "X" in dataset.layers else next(iter(dataset.layers), None)
    overlaps = dataset.overlaps(main) if main is not None else {}
    for member in dataset.members:
        entry = result.sources.add(id=member.id, format=member.source.format, n_cells=member.n_cells)
        if main is not None and (view := member.views.get(main)) is not None:
            entry.n_genes, entry.gene_overlap = len(view.genes.names), overlaps[member.id]
            entry.fast_path, entry.storage = view.matrix.fast, view.matrix.storage
        warnings += dict.fromkeys(f"{member.id}: {note.text}" for note in member.source.notes)
    result.matches.extend(pb.DescribeResponse.Match(**match._asdict()) for match in matches(dataset))
    result.warnings.extend([*(note.text for note in dataset.notes), *warnings])
    return result


def _columns(dataset: Dataset, result: pb.DescribeResponse, warnings: list[str]) -> None:
    """Types are judged from the first cells of the first few sources that have each column."""
    kinds: dict[str, list[pa.DataType]] = {name: [] for name in dataset.obs.names}
    for member in dataset.members:
        if wanted := [n for n in member.source.obs.columns if n in kinds and len(kinds[n]) < _PROBED_SOURCES]:
            with member.reading(), member.source.session():
                for name in wanted:
                    try:
                        kinds[name].append(member.column(name, 0, min(member.n_cells, _PROBED_CELLS)).array.type)
                    except Unavailable:
                        raise
                    except Error as error:
                        warnings.append(str(error))
    for name, found in kinds.items():
        lacking = []
        if name in dataset.obs.annotations:
            found = [dataset.obs.annotations[name].read(name, 0, 0).array.type]
        elif lacking := [member.id for member in dataset.members if name not in member.source.obs.columns]:
            warnings += cautions.about_absent_column(name, dataset.members)
        numbers = [kind for kind in found if is_number(kind)]
        if numbers and len(numbers) < len(found):
            dataset.obs.note_mixed_kinds(name)
        kind = common_type(numbers).name if numbers and numbers == found else "labels"
        result.columns.add(name=name, type=kind, missing_in=lacking)
    for name, kind in zip(BUILT_IN, ("text", "labels", "float64", "int64"), strict=True):
        result.columns.add(name=name, type=kind)
