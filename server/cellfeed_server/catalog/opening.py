"""Opens one source, applies the options that choose its data, samples it, and makes its record.

A layer or an obsm array that cannot be read is left out, so that it costs only itself. X is never left out.
"""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, Unavailable
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.catalog.changes import Watch, sighting
from cellfeed_server.catalog.features import Genes, apply_options, named_features, names_genome, typed_features
from cellfeed_server.catalog.record import (
    ArrayFacts,
    MatrixFacts,
    Reader,
    SourceFacts,
    SourceRecord,
    View,
    cache_file,
    paged_array,
    place_of,
)
from cellfeed_server.catalog.survey import FEWEST_RUNS, Sample, Survey, sample_matrix, sample_rows, take_survey
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.memo import Learnt
from cellfeed_server.naming import explain, naming
from cellfeed_server.sources.base import Layer, Source
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.sources.storage.ranged import DiskNotes
from cellfeed_server.store.disk import Disk, learnt_name

ORDINARY_CHUNK = 128 << 20  # Allowed under any budget.
X = Subject("layer", "X")


def open_record(
    spec: SourceSpec, runs: int, disk: Disk | None, known: dict[str, Genes], budget: float = math.inf
) -> SourceRecord:
    """`runs` is the number of places sampled, `known` gathers the gene lists seen so far, and `budget` is in bytes."""
    with naming(spec.path):
        file = PinnedFile(spec.path) if not is_url(spec.path) and os.path.isfile(spec.path) else None
        with opening(spec, None if disk is None else partial(disk_notes, disk, spec)) as source:
            _check_size(source, file)
            layers, genes = apply_options(source, spec, known)
            _leave_out_huge_chunks(source, layers, budget)
            place = place_of(spec)

            def old_survey(count: str) -> str:
                content = ("samples", count, *layers, *source.reading)
                return cache_file(spec, place, source.version, source.obs.length, *content)

            files = source.files or file
            watch = None if files is None else Watch(files, sighting(files, disk, place, source.version, old_survey))
            record = SourceRecord(
                spec=spec,
                place=place,
                version=source.version if watch is None else watch.seen.version,
                facts=_facts(source, spec, layers),
                matrices={},
                arrays={name: _array_facts(source, name) for name in source.obsm},
                runs=runs,
                names_digest="",
                ends_digest="",
                reader=Reader.of(source),
                watch=watch,
            )
            survey = _survey_of_readable(record, layers, disk)
            matrices = {
                Subject("layer", name): _view(record.reader, layer, genes[layer.var], survey.samples[name])
                for name, layer in layers.items()
            }
            matrices |= _modalities(record.reader, matrices.get(X), spec, known, budget)
    source.meter.total = 0
    return replace(record, matrices=matrices, names_digest=survey.names_digest, ends_digest=survey.ends_digest)


def _check_size(source: Source, file: PinnedFile | None) -> None:
    """Before any name is read."""
    layers = [*source.layers.values(), *(modality.layer for modality in (source.modalities or {}).values())]
    limits.of_a_source(source.obs.length, max((layer.matrix.shape[1] for layer in layers), default=0))
    if file is not None and source.format != "mtx":  # Its cells are those of another file.
        limits.within_reason("cells", source.obs.length, file.status.size)


def resampled(record: SourceRecord, runs: int, disk: Disk | None) -> SourceRecord:
    """The record that the source has in a dataset of another size. It shares the reader."""
    views = {name.name: view for name, view in record.matrices.items() if name.kind == "layer"}

    def take() -> Survey:
        source = record.reader.source()
        with source.session():
            return take_survey(source, {name: Layer(view.matrix, view.var) for name, view in views.items()}, runs)

    survey = _recalled(replace(record, runs=runs), list(views), disk, take)
    record.check()
    matrices = dict(record.matrices)
    for name, view in record.matrices.items():
        if name.kind == "layer" or not record.facts.is_mudata:
            sample = survey.samples[name.name if name.kind == "layer" else "X"]
            matrices[name] = view._replace(sample=sample, facts=MatrixFacts.of(view.matrix, sample.row_bytes))
    return replace(record, runs=runs, matrices=matrices, names_digest=survey.names_digest)


def disk_notes(disk: Disk, spec: SourceSpec, version: str) -> DiskNotes:
    name_of = partial(learnt_name, place_of(spec), version)
    return DiskNotes(
        lambda name: disk.recall_bytes(name_of(name)), lambda name, data: disk.keep_learnt(name_of(name), data)
    )


def _facts(source: Source, spec: SourceSpec, layers: dict[str, Layer]) -> SourceFacts:
    return SourceFacts(
        format=source.format,
        n_cells=int(source.obs.length),
        columns=tuple(source.obs.columns),
        graphs=tuple(source.graphs),
        reading=source.reading,
        said_log_base=source.said_log_base,
        default_layer=source.default_layer,
        main_modality=source.main_modality,
        is_mudata=source.modalities is not None,
        has_presence=source.presence is not None,
        names_genome=any(names_genome(layer.var, spec.genome) for layer in layers.values()),
        beside=tuple(source.stamps.values())[1:],
    )


def _array_facts(source: Source, name: str) -> ArrayFacts:
    array = source.obsm[name]
    return ArrayFacts(tuple(map(int, array.shape[1:])), array.dtype, int(paged_array(array).chunk))


def _view(reader: Reader, layer: Layer, genes: Genes, sample: Sample) -> View:
    stored_as = tuple(Subject("layer", name) for name, other in reader.source().layers.items() if other == layer)
    facts = MatrixFacts.of(layer.matrix, sample.row_bytes)
    return View(reader, stored_as, facts, tuple(layer.var.columns), genes, sample)


def _modalities(
    reader: Reader, main: View | None, spec: SourceSpec, known: dict[str, Genes], budget: float
) -> dict[Subject, View]:
    """MuData's are sampled alike in a dataset of any size. A 10x file's are columns of X's matrix."""
    source = reader.source()
    if source.modalities is None:
        if main is None:
            return {}
        typed = typed_features(main.var, main.genes, spec, known)
        return {Subject("modality", name): main._replace(genes=genes) for name, genes in typed.items()}
    rows = sample_rows(source.obs.length, FEWEST_RUNS)
    views = {}
    for name, (layer, present) in source.modalities.items():
        with naming(f"modality {name!r}"):
            _leave_out_huge_chunks(source, {"X": layer}, budget)  # It refuses an X.
            view = _view(reader, layer, named_features(layer.var, None, spec, known), sample_matrix(layer.matrix, rows))
        subject = Subject("modality", name)
        views[subject] = view._replace(stored_as=(subject,), present=present)
    return views


def _survey_of_readable(record: SourceRecord, layers: dict[str, Layer], disk: Disk | None) -> Survey:
    """Takes out of `layers` those whose samples cannot be read."""
    source = record.reader.source()
    take = partial(take_survey, source, layers, record.runs)
    try:
        return _recalled(record, list(layers), disk, take)
    except Unavailable:
        raise
    except Exception:
        if not _leave_out_corrupt(source, layers, record.runs):
            raise
    return _recalled(record, list(layers), disk, take)


def _recalled(record: SourceRecord, layers: list[str], disk: Disk | None, take: Callable[[], Survey]) -> Survey:
    """Nothing is read if the source is untouched since it was last surveyed."""
    if disk is None:
        return take()
    name = learnt_name(record.place, record.version, record.cache_file("survey", str(record.runs), *layers))
    names_digest, ends_digest, samples = Learnt(disk, name, "").fact(take)
    return Survey(names_digest, ends_digest, {layer: Sample(*sample) for layer, sample in samples.items()})


def _leave_out_huge_chunks(source: Source, layers: dict[str, Layer], budget: float) -> None:
    """Decoding a chunk takes at least twice its size."""
    largest = max(ORDINARY_CHUNK, budget / 2)

    for name, (matrix, _) in list(layers.items()):
        if matrix.decode_bytes > largest:
            _leave_out(source, layers, name, _too_large(matrix.decode_bytes))
    for name, array in list(source.obsm.items()):
        if array.decode_bytes > largest:
            cause = f"obsm {name!r} is left out: {_too_large(array.decode_bytes)}"
            source.findings.add(Finding("left_out", cause, subject=Subject("obsm", name)))
            del source.obsm[name]


def _too_large(size: int) -> str:
    return (
        f"its matrix has chunks of {size / 1e6:,.0f} MB that can only be decoded whole; write it again with smaller "
        f"chunks, or raise --memory to {math.ceil(2 * size / 2**20)}MiB"
    )


def _leave_out_corrupt(source: Source, layers: dict[str, Layer], runs: int) -> bool:
    """For use when a survey has failed. True if a layer's samples were the cause."""
    source.check()
    rows, before = sample_rows(source.obs.length, runs), len(layers)
    for name, (matrix, _) in list(layers.items()):
        try:
            sample_matrix(matrix, rows)
        except Exception as error:
            if not isinstance(cause := explain(error), DataError):
                raise
            _leave_out(source, layers, name, str(cause))
    return len(layers) < before


def _leave_out(source: Source, layers: dict[str, Layer], name: str, cause: str) -> None:
    if name == "X" or len(layers) == 1:
        raise DataError(cause)
    source.findings.add(Finding("left_out", f"its layer {name!r} is left out: {cause}", subject=Subject("layer", name)))
    del layers[name]
