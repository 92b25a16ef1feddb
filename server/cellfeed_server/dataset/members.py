"""A source as a member of a dataset: checked, with its options applied, its genes named and its rows sampled."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, Error, Unavailable, nearest, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.sheets import as_numbers
from cellfeed_server.dataset.rewrites import Sighting, Watch, cached_version
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Frame, Layer, LocalFiles, Matrix, Source, Values
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.sources.notes import Notes, Subject
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.sources.storage.folders import is_s3
from cellfeed_server.store import packing
from cellfeed_server.store.disk import Disk, file_name

_GENES = "Gene Expression"
_GENOME = "genome"
_SAMPLE_RUN = 4
FEWEST_RUNS, MOST_RUNS = 2, 8
_RECENT = 4


class Genes(NamedTuple):
    """The features that a layer serves. Sources with equal ones share one object."""

    names: pa.Array
    kept: Array | None  # Their stored columns; None for all.
    digest: str


class Sample(NamedTuple):
    digest: str
    row_bytes: float
    row_entries: float
    counts: bool | None  # None if every sampled value is zero.
    least: float = 0.0
    most: float = 0.0


class View(NamedTuple):
    matrix: Matrix
    var: Frame
    genes: Genes
    sample: Sample


@dataclass(eq=False)
class Member:
    id: str
    spec: SourceSpec
    source: Source
    views: dict[str, View]
    names_digest: str
    cache_version: str  # What its rows are filed under in the disk cache.
    version: str  # Differs after a change to the stored data, and not when files are only touched.
    watch: Watch | None = None

    @property
    def n_cells(self) -> int:
        return self.source.obs.length

    @property
    def place(self) -> str:
        return _place(self.spec)

    @property
    def unused_options(self) -> frozenset[str]:
        """The options that its spec sets and that mean nothing for a source of its kind."""
        spec, kind, tables = self.spec, self.source.format, [view.var for view in self.views.values()]
        typed_features, tiled = any(map(_type_column, tables)), kind in ("soma", "tiledb", "cellarr")
        applies = {
            "gene_key": bool(tables),
            # Before features had types, 10x files kept a matrix for each genome.
            "genome": any(_GENOME in var.columns for var in tables) or (kind == "10x" and not typed_features),
            "measurement": kind == "soma",
            "attribute": kind in ("tiledb", "cellarr"),
            **dict.fromkeys(("timestamp", "tiledb_config"), tiled),
            **dict.fromkeys(("s3_endpoint", "s3_region", "s3_anonymous"), is_s3(spec.path)),
        }
        unused = [name for name, applied in applies.items() if getattr(spec, name) and not applied]
        return frozenset(unused + [f"numeric {name!r}" for name in spec.numeric if name not in self.source.obs.columns])

    def cache_file(self, *content: str) -> str:
        return _cache_file(self.spec, self.n_cells, self.cache_version, *content)

    def check(self) -> None:
        """Raises if the source is no longer the one that was opened."""
        self.source.check()
        self._check_for_rewrite()

    def _check_for_rewrite(self) -> None:
        if self.watch is not None:
            self.watch.check()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around every read while serving: failures name the source, and a change in it is given as their cause."""
        with naming(self.id):
            self._check_for_rewrite()
            try:
                yield
            except Unavailable:
                raise
            except Exception:
                self.check()
                raise
            self._check_for_rewrite()

    def column(self, name: str | None, start: int, stop: int) -> Values:
        """Part of an obs column, or of the cells' names."""
        with self.reading():
            values = self.source.obs.read(name, start, stop)
            if name is None or name not in self.spec.numeric:
                return values
            if (numbers := as_numbers(as_text(values.array))) is None:
                raise DataError(f"its column {name!r} does not hold only numbers; take it out of the option numeric")
            return Values(numbers)


def as_text(values: pa.Array) -> pa.Array:
    """Any column as large strings, with NaN as missing."""
    if pa.types.is_dictionary(values.type):
        return as_text(values.dictionary).take(values.indices)
    if pa.types.is_floating(values.type):
        values = pa.array(values.to_numpy(zero_copy_only=False), from_pandas=True)
        values = values.cast(pa.float32()) if values.type == pa.float16() else values
    if pa.types.is_boolean(values.type):
        values = pc.if_else(values, "True", "False")
    return values.cast(pa.large_string())


def text_digest(values: pa.Array) -> str:
    values = as_text(values).fill_null("\0")
    if not len(values):
        return digest("")
    offsets = np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)
    return digest(offsets - offsets[0], np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]])


def _place(spec: SourceSpec) -> str:
    """Which data a spec reads, apart from its version."""
    path = spec.path if is_s3(spec.path) else os.path.realpath(spec.path)
    return repr((path, spec.s3_endpoint, spec.measurement, spec.timestamp))


def _cache_file(spec: SourceSpec, n_cells: int, version: str, *content: str) -> str:
    options = (spec.layer, spec.genome, spec.attribute, spec.numeric)
    return file_name(_place(spec), version, repr((n_cells, *options, content)))


def open_member(spec: SourceSpec, source_id: str, runs: int, disk: Disk | None, known: dict[str, Genes]) -> Member:
    """`runs` is the number of places sampled; `known` gathers the gene lists seen so far."""
    with naming(spec.path):
        file = PinnedFile(spec.path) if not is_s3(spec.path) and os.path.isfile(spec.path) else None
        with opening(spec) as source:
            layers, genes = _apply_options(source, spec, known)
            files = file or source.files
            seen, found = _sighting_and_survey(spec, source, files, layers, runs, disk)
    source.meter.total = 0
    views = {
        name: View(matrix, var, genes[var], Sample(*found["layers"][name], *found["ranges"][name]))
        for name, (matrix, var) in layers.items()
    }
    rows_digest = _rows_digest(views, found["names"])
    version = source.version if files is None else digest(seen.bytes_digest, rows_digest)
    watch = None if files is None else Watch(files, seen, rows_digest, partial(_resample, spec, runs))
    return Member(source_id, spec, source, views, found["names"], seen.version, version, watch)


def _rows_digest(views: dict[str, View], names_digest: str) -> str:
    return digest(names_digest, *(name + view.genes.digest + view.sample.digest for name, view in views.items()))


def _resample(spec: SourceSpec, runs: int) -> str:
    fresh = open_member(spec, spec.path, runs, None, {})
    return _rows_digest(fresh.views, fresh.names_digest)


def _sighting_and_survey(
    spec: SourceSpec, source: Source, files: LocalFiles | None, layers: dict[str, Layer], runs: int, disk: Disk | None
) -> tuple[Sighting, dict[str, Any]]:
    """Both come from the disk cache, and nothing is read, if the source is untouched since it was last opened."""
    survey = cache(partial(_survey, source, layers))

    def survey_file(version: str, runs: int) -> str:
        return _cache_file(spec, source.obs.length, version, "samples", str(runs), *layers)

    def same_rows(version: str) -> bool | None:
        assert disk is not None
        # The source may have been in a dataset of another size, and so have been sampled in other places.
        for count in (runs, *range(FEWEST_RUNS, MOST_RUNS + 1)):
            if (earlier := disk.recall(survey_file(version, count))) is not None:
                return _digests(earlier) == _digests(survey(count))
        return None

    if files is None:
        seen = Sighting("", "", source.version)
    elif disk is None:
        seen = Sighting(files.stamp(), files.sample_bytes(), source.version)
    else:
        seen = cached_version(disk, _place(spec), source.version, files, same_rows)
    if disk is None:
        return seen, survey(runs)
    if "ranges" not in (found := disk.recall(survey_file(seen.version, runs)) or {}):
        disk.keep(survey_file(seen.version, runs), found := survey(runs))
    return seen, found


def _digests(survey: dict[str, Any]) -> list[str]:
    return [survey["names"], *(Sample(*sample).digest for sample in survey["layers"].values())]


def _apply_options(
    source: Source, spec: SourceSpec, known: dict[str, Genes]
) -> tuple[dict[str, Layer], dict[Frame, Genes]]:
    """The layers that are served, and the genes of each one's var."""
    layers, n = dict(source.layers), source.obs.length
    if spec.layer is not None:
        if spec.layer not in layers:
            raise DataError(f"it has no layer {spec.layer!r}; {nearest(spec.layer, layers)}")
        layers["X"] = layers[spec.layer]
    for name, array in list(source.obsm.items()):
        if array.shape[0] != n or array.dtype.kind not in "biuf":
            source.notes.add(f"obsm {name!r} is left out: it is not {n:,} rows of numbers")
            del source.obsm[name]
    genes: dict[Frame, Genes] = {}
    for name, (matrix, var) in list(layers.items()):
        if matrix.shape != (n, var.length):
            raise DataError(
                f"its {name} is {matrix.shape[0]:,} by {matrix.shape[1]:,} but it lists {n:,} cells and "
                f"{var.length:,} genes; it is inconsistent, so write it again"
            )
        try:
            genes[var] = genes.get(var) or _genes(var, spec, source.notes, known)
        except Error as error:
            if name != "raw" or "X" not in layers or isinstance(error, Unavailable):
                raise
            source.notes.add(f"its raw is left out: {error}")
            del layers[name]
    if spec.genome is not None and any(_GENOME in var.columns for var in genes):
        for name in (name for name, layer in layers.items() if _GENOME not in layer.var.columns):
            text = f"the option genome does not apply to its {name}, whose var has no column {_GENOME!r}"
            source.notes.add(text, Subject("layer", name))
    return layers, genes


def _genes(var: Frame, spec: SourceSpec, notes: Notes, known: dict[str, Genes]) -> Genes:
    key = None if spec.gene_key in (None, "_index") else spec.gene_key
    if key is not None and key not in var.columns:
        raise DataError(f"its var has no column {key!r} for gene_key; {nearest(key, ['_index', *var.columns])}")
    names, kept = as_text(var.read(key, 0, var.length).array), None
    if (left_out := _of_other_types(var, spec, notes) | _of_other_genomes(var, spec)).any():
        kept = np.flatnonzero(~left_out)
        names = names.take(kept)
    if names.null_count:
        raise DataError(f"{names.null_count:,} of its genes have no {key or 'name'}; choose a full column as gene_key")
    for genes in list(known.values())[-_RECENT:]:
        # Most sources have the genes of those before them, and comparing is far quicker than hashing.
        if kept is None and genes.kept is None and names.equals(genes.names):
            return genes
    mark = digest(text_digest(names), "" if kept is None else kept, str(var.length))
    return known.setdefault(mark, Genes(names, kept, mark))


def _type_column(var: Frame) -> str | None:
    return next((name for name in ("feature_types", "feature_type") if name in var.columns), None)


def _of_other_types(var: Frame, spec: SourceSpec, notes: Notes) -> Array:
    """True for each feature that the option `feature_types`, or its default, leaves out."""
    column = _type_column(var)
    if isinstance(spec.feature_types, list) and column is None and spec.feature_types != [_GENES]:
        raise DataError("its var has no feature types to choose from; leave out the option feature_types")
    if column is None or spec.feature_types == "all":
        return np.zeros(var.length, np.bool_)
    types = as_text(var.read(column, 0, var.length).array)
    present = [str(kind) for kind in types.unique().to_pylist()]
    for kind in spec.feature_types or ():
        if kind not in present:
            raise DataError(f"it has no features of type {kind!r}; {nearest(kind, present)}")
    wanted = spec.feature_types or ([_GENES] if _GENES in present else present)
    others = [kind for kind in present if kind not in wanted and kind != "None"]
    if others and spec.feature_types is None:
        notes.add(f"its features of type {some(others)} are left out; the option feature_types brings them in")
    return _among(types, others)


def _of_other_genomes(var: Frame, spec: SourceSpec) -> Array:
    """True for each feature that the option `genome` leaves out. Those of no genome, such as antibodies, stay."""
    if spec.genome is None or _GENOME not in var.columns:
        return np.zeros(var.length, np.bool_)
    genomes = as_text(var.read(_GENOME, 0, var.length).array)
    present = [name for name in genomes.unique().to_pylist() if name]
    if spec.genome not in present:
        choices = f"choose from {some(present, 12)}" if present else "it names none, so leave out the option genome"
        raise DataError(f"it has no genome {spec.genome!r}; {choices}")
    return _among(genomes, [name for name in present if name != spec.genome])


def _among(values: pa.Array, chosen: list[str]) -> Array:
    return pc.is_in(values, pa.array(chosen, values.type)).to_numpy(zero_copy_only=False)


def _survey(source: Source, layers: dict[str, Layer], runs: int) -> dict[str, Any]:
    """Samples for the fingerprint and for size estimates. What is hashed does not depend on how it is stored."""
    n = source.obs.length
    starts = np.unique(np.linspace(0, max(n - _SAMPLE_RUN, 0), runs).astype(np.int64)) if n else np.empty(0, np.int64)
    rows = np.unique(starts[:, None] + np.arange(min(_SAMPLE_RUN, n)))
    names = [text_digest(source.obs.read(None, start, min(start + _SAMPLE_RUN, n)).array) for start in starts.tolist()]
    if n and not layers:
        # Without a matrix, the columns are the data.
        names += [text_digest(source.obs.read(name, n // 2, min(n // 2 + 64, n)).array) for name in source.obs.columns]
        names += [digest(array.take(rows)) for array in source.obsm.values()]
    samples = {matrix: _sample(matrix, rows) for matrix in {layer.matrix for layer in layers.values()}}
    # The first release reads this record too, and takes four values for each layer.
    return {
        "names": digest(*names),
        "layers": {name: samples[layer.matrix][:4] for name, layer in layers.items()},
        "ranges": {name: samples[layer.matrix][4:] for name, layer in layers.items()},
    }


def _sample(matrix: Matrix, rows: Array) -> Sample:
    if not len(rows) or not matrix.shape[1]:
        return Sample("", 0.0, 0.0, None)
    block, width = matrix.sample(rows), matrix.shape[1]
    records = packing.pack(block, width, None, width, matrix.dtype)
    indptr, columns, values = packing.unpack(records, width, matrix.dtype)
    entries = len(block.data) / len(rows) if matrix.stored is None else matrix.stored / matrix.shape[0]
    # A sample of loose entries says nothing of how rows will pack, but their values do.
    counts = bool(((values > 0) & (values == np.floor(values))).all()) if len(values) else None
    if len(indptr) - 1 != len(rows) or not len(values):
        row_bytes = entries * (1.7 if counts else 1.2 + values.itemsize)
    elif matrix.storage.startswith("dense"):
        row_bytes = records.offsets[-1] / len(rows)
    else:
        row_bytes = entries * records.offsets[-1] / len(block.data)
    mark, finite = digest(indptr, columns, values.astype(np.float64)), values[np.isfinite(values)]
    return Sample(
        mark, float(row_bytes), float(entries), counts, float(finite.min(initial=0)), float(finite.max(initial=0))
    )
