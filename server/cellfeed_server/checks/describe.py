"""What a dataset holds, and what is wrong with it."""

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, Unavailable
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.columns import common_type, is_number
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import BUILT_IN
from cellfeed_server.dataset.work import Work
from cellfeed_server.query.gene_keys import gene_tables
from cellfeed_server.query.matches import matches
from cellfeed_server.query.ranked_warnings import ranked_warnings

_PROBED_SOURCES = 16
_PROBED_CELLS = 10_000
_PROBED_GENE_TABLES = 64
_EXAMPLE_GENES = 2


def describe(dataset: Dataset) -> pb.DescribeResponse:
    result = pb.DescribeResponse(
        name=dataset.name, n_cells=dataset.n_cells, n_genes=dataset.n_genes, fingerprint=dataset.fingerprint
    )
    warnings = list[str]()
    for name, layer in dataset.layers.items():
        kinds = {member.views[name].sample.counts for member in layer.holders} - {None}
        result.layers.add(
            name=name,
            n_genes=len(layer.axis.names),
            dtype=layer.dtype.name,
            values="mixed" if len(kinds) > 1 else "not counts" if False in kinds else "counts",
            cache_bytes=dataset.matrix_track(name).total_bytes,
            missing_in=[member.id for member in dataset.members if name not in member.views],
        )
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
    _sources(dataset, result)
    result.matches.extend(pb.DescribeResponse.Match(**match._asdict()) for match in matches(dataset))
    result.warnings.extend(ranked_warnings(dataset, result, warnings))
    return result


def _sources(dataset: Dataset, result: pb.DescribeResponse) -> None:
    entries = {m: result.sources.add(id=m.id, format=m.source.format, n_cells=m.n_cells) for m in dataset.members}
    if (main := "X" if "X" in dataset.layers else next(iter(dataset.layers), None)) is None:
        return
    overlaps, views = dataset.overlaps(main), {member: member.views[main] for member in dataset.layers[main].holders}
    for member, view in views.items():
        entry = entries[member]
        entry.n_genes, entry.gene_overlap = len(view.genes.names), overlaps[member.id]
        entry.fast_path, entry.storage = view.matrix.fast, view.matrix.storage
        entry.example_genes.extend(view.genes.names[:_EXAMPLE_GENES].to_pylist())
    for table in gene_tables(views.items(), _PROBED_GENE_TABLES):
        examples = {key: names[0].as_py() for key, names in table.names.items() if key != table.key}
        for member in table.members:
            entries[member].gene_keys.update(examples)
            entries[member].gene_keys_read = True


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
        else:
            lacking = [member.id for member in dataset.members if name not in member.source.obs.columns]
        numbers = [kind for kind in found if is_number(kind)]
        if numbers and len(numbers) < len(found):
            dataset.obs.note_mixed_kinds(name)
        kind = common_type(numbers).name if numbers and numbers == found else "labels"
        result.columns.add(name=name, type=kind, missing_in=lacking)
    for name, kind in zip(BUILT_IN, ("text", "labels", "float64", "int64"), strict=True):
        result.columns.add(name=name, type=kind)
