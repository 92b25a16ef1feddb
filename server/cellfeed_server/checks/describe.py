"""What a dataset holds, and what is wrong with it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, Unavailable, some
from cellfeed_proto.findings import Finding, Subject, gathered
from cellfeed_proto.scales import COUNTS, FRACTIONS, UNKNOWN
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import is_number, repeated
from cellfeed_server.checks import columns, copies, genes, values
from cellfeed_server.checks.gene_keys import gene_tables
from cellfeed_server.checks.reach import Reach
from cellfeed_server.checks.review import CHECKS
from cellfeed_server.dataset.columns import common_type
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import BUILT_IN
from cellfeed_server.dataset.options import matches, unused_relabels
from cellfeed_server.sources.base import GENES, RNA
from cellfeed_server.work import Work

_PROBED_SOURCES = 16
_PROBED_CELLS = 10_000
_PROBED_GENE_TABLES = 64
_EXAMPLE_GENES = 2
_LARGEST_PASS = 20_000_000  # Entries that are read to tell what a matrix holds.


def describe(dataset: Dataset) -> pb.DescribeResponse:
    result = pb.DescribeResponse(
        name=dataset.name, n_cells=dataset.n_cells, n_genes=dataset.n_genes, fingerprint=dataset.fingerprint
    )
    findings = list[Finding]()
    scales = {name: values.scales(dataset, name, dataset.members, Work(), _LARGEST_PASS) for name in dataset.layers}
    for name, layer in dataset.layers.items():
        kinds = {scale.kind for scale in scales[name]} - {UNKNOWN, FRACTIONS}
        result.layers.add(
            name=name,
            n_genes=len(layer.axis.names),
            dtype=layer.dtype.name,
            values="mixed" if any(values.mixed(scales[name])) else "not counts" if kinds - {COUNTS} else "counts",
            scales=sorted(kinds),
            cache_bytes=dataset.matrix_track(layer).total_bytes,
            missing_in=[member.id for member in dataset.members if member not in layer.views],
        )
    for name, modality in dataset.modalities.items():
        n_cells = np.count_nonzero(dataset.present(modality, Work()))
        result.modalities.add(
            name=name, n_features=len(modality.axis.names), dtype=modality.dtype.name, n_cells=n_cells
        )
    for name in dataset.obsm_names:
        try:
            dtype, shape = dataset.array_type(name)
            result.obsm.add(name=name, dtype=dtype.name, shape=shape)
        except Error as error:
            findings.append(Finding("left_out", str(error), subject=Subject("obsm", name)))
    result.obsp.extend(dataset.graph_names)
    _columns(dataset, result, findings)
    _sources(dataset, result)
    result.matches.extend(pb.DescribeResponse.Match(**match._asdict()) for match in matches(dataset))
    findings += _about_all_cells(dataset, result, scales.get("X", []))
    result.findings.extend(finding.message() for finding in gathered(findings, dataset.config.allow))
    return result


def _about_all_cells(dataset: Dataset, description: pb.DescribeResponse, scales: list[pb.Scale]) -> Iterator[Finding]:
    """What a query of every cell, column and X would be told, and what is found only in passing."""
    members = dataset.members_with(None)
    yield from dataset.findings
    yield from unused_relabels(dataset, dataset.config.relabel, Work())
    for member in dataset.members_with_findings():
        yield from (replace(finding, sources=(member.id,)) for finding in member.findings)
    yield from copies.in_dataset(dataset, _LARGEST_PASS, Work())
    layers = ["X"] if "X" in dataset.layers else []
    reach = Reach(dataset, None, members, layers=layers, modalities=list(dataset.modalities))
    checked = [finding for check in CHECKS for finding in check(reach, Work())]
    yield from checked
    if layers:
        axis = dataset.layers["X"].axis
        yield from list(values.mixed(scales)) or values.counts_elsewhere(scales)
        if all(finding.code != "unlike_genes" for finding in checked):
            yield from genes.unmeasured(dataset, "X", members, axis.names)
        if axis.identical and (twice := repeated(axis.names)):
            cause = f"several columns are named {some(twice)}, and stay apart unless genes= asks for them"
            yield Finding("repeated_genes", cause)
    for name in dataset.modalities:
        if name not in (GENES, RNA):
            yield from genes.unmeasured_features(dataset, pb.Query.Modality(name=name), members)
    for name, others in columns.alike_columns(dataset, description.columns).items():
        for other in others:
            yield columns.misnamed(name, other, tuple(m.id for m in members if other in m.columns))


def _sources(dataset: Dataset, result: pb.DescribeResponse) -> None:
    entries = {m: result.sources.add(id=m.id, format=m.facts.format, n_cells=m.n_cells) for m in dataset.members}
    if (main := "X" if "X" in dataset.layers else next(iter(dataset.layers), None)) is None:
        return
    views = dataset.layers[main].views
    for member, view in views.items():
        entry = entries[member]
        entry.n_genes, entry.gene_overlap = len(view.genes.names), dataset.layers[main].overlaps[view.genes.digest]
        entry.fast_path, entry.storage = view.facts.fast, view.facts.storage
        entry.example_genes.extend(view.genes.names[:_EXAMPLE_GENES].to_pylist())
    for table in gene_tables(views.items(), _PROBED_GENE_TABLES):
        examples = {key: names[0].as_py() for key, names in table.names.items() if key != table.key}
        for member in table.members:
            entries[member].gene_keys.update(examples)
            entries[member].gene_keys_read = True


def _columns(dataset: Dataset, result: pb.DescribeResponse, findings: list[Finding]) -> None:
    """Types are judged from the first cells of the first few sources that have each column."""
    kinds: dict[str, list[pa.DataType]] = {name: [] for name in dataset.obs.names}
    for member in dataset.members:
        if wanted := [n for n in member.columns if n in kinds and len(kinds[n]) < _PROBED_SOURCES]:
            with member.reading(), member.source.session():
                for name in wanted:
                    try:
                        kinds[name].append(member.column(name, 0, min(member.n_cells, _PROBED_CELLS)).array.type)
                    except Unavailable:
                        raise
                    except Error as error:
                        findings.append(Finding("damaged_data", str(error), subject=Subject("column", name)))
    for name, found in kinds.items():
        lacking = []
        if name in dataset.obs.annotations:
            found = [dataset.obs.annotations[name].read(name, 0, 0).array.type]
        else:
            lacking = [member.id for member in dataset.members if name not in member.columns]
        numbers = [kind for kind in found if is_number(kind)]
        if numbers and len(numbers) < len(found):
            findings.append(columns.mixed_kinds(name))
        kind = common_type(numbers).name if numbers and numbers == found else "labels"
        result.columns.add(name=name, type=kind, missing_in=lacking)
    for name, kind in zip(BUILT_IN, ("text", "labels", "float64", "int64"), strict=True):
        result.columns.add(name=name, type=kind)
