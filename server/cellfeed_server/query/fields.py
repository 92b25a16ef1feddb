"""The columns of a stream's frames: what each one is, and how it is filled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import frames, limits
from cellfeed_proto.errors import Error, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import as_text, repeated
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import JoinedMatrix, summed
from cellfeed_server.dataset.obs import DETECTED, TOTAL
from cellfeed_server.dataset.packings import rows_in, totals_in
from cellfeed_server.dataset.tracks import GeneSubset, is_worth_caching, texts_of
from cellfeed_server.query.genes import GeneChoice, choose_features, choose_genes
from cellfeed_server.query.selection import Selector
from cellfeed_server.store import packing
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Track
from cellfeed_server.work import slabs


class Field(NamedTuple):
    """`fill` takes a frame's records of `track` or, with no track, its row numbers."""

    about: pb.Prepared.Field
    track: Track | None
    fill: Callable[..., pa.Array]
    digest: str = ""
    row_bytes: int = 8
    nbytes: int = 0  # Without shared results.
    uses: object = None  # A shared result that must stay while the field does.

    @property
    def passes_through(self) -> bool:
        """Whether its records go into a frame as they are."""
        return self.fill is as_stored

    @property
    def is_total(self) -> bool:
        """Whether it needs only the totals of its records."""
        return self.fill is totals


def as_stored(records: Records) -> pa.Array:
    return frames.records(records.offsets, records.data)


def totals(records: Records) -> pa.Array:
    assert records.totals is not None
    return frames.numbers(records.totals)


def _subset_rows(records: Records) -> pa.Array:
    return as_stored(rows_in(records))


def _subset_totals(records: Records) -> pa.Array:
    return frames.numbers(totals_in(records))


def _detected(records: Records) -> pa.Array:
    return frames.numbers(packing.detected(records))


def _recut(cut: Array, width: int, dtype: np.dtype[Any], records: Records) -> pa.Array:
    return as_stored(packing.recut(records, cut, width, dtype))


@dataclass(frozen=True)
class Fields:
    genes: GeneChoice
    fields: list[Field]
    findings: list[Finding]
    subsets: list[GeneSubset]

    @property
    def tracks(self) -> list[Track]:
        return list(dict.fromkeys(field.track for field in self.fields if field.track is not None))

    def digest(self) -> str:
        parts = (part for field in self.fields for part in (field.about.SerializeToString(), field.digest))
        return digest(self.genes.digest, *parts)


def choose_fields(selector: Selector, query: pb.Query, served: list[Array] | None) -> Fields:
    """`served` is lists of ascending rows that cover all that the stream may hold, or None for every cell."""
    asked = (query.layers, query.obsm, query.obs, query.labels, query.text, query.modalities)
    limits.within("the number of fields", sum(map(len, asked)), limits.FIELDS)
    genes = choose_genes(selector.dataset, query, selector.layer, selector.work)
    make = _FieldMaker(selector, query, served, genes)
    fields = []
    if selector.layer is not None:
        _refuse_unmarked_cells(selector.dataset, query, served)
        fields.append(make.layer("X", selector.layer))
    fields += (make.layer(f"layers/{name}", name) for name in dict.fromkeys(query.layers))
    fields += map(make.array, dict.fromkeys(query.obsm))
    fields += map(make.column, dict.fromkeys(query.obs))
    fields += map(make.labels, dict.fromkeys(query.labels))
    fields += map(make.text, dict.fromkeys(query.text))
    for modality in {modality.name: modality for modality in query.modalities}.values():
        fields += [make.modality(modality), make.has_modality(modality.name)]
    return Fields(genes, fields, make.findings, list(make.subsets.values()))


def _refuse_unmarked_cells(dataset: Dataset, query: pb.Query, served: list[Array] | None) -> None:
    """A cell that is absent from the modality that is X has an empty row, which only `present` tells from zeros."""
    marked = {modality.name for modality in query.modalities}
    for member in dataset.members:
        main = member.facts.main_modality
        if main is None or main in marked or (present := member.modalities[main].present) is None:
            continue
        start = dataset.start_of(member)
        own = (rows[slice(*rows.searchsorted([start, start + member.n_cells]))] - start for rows in served or ())
        if served is None or not all(present[rows].all() for rows in own):
            raise Error(
                f"some of the cells of {member.id} are absent from {main!r}, the modality that is X; select the others "
                f"with where= on the column {f'has_{main}'!r}, or have them marked with modalities=[{main!r}]"
            )


class _FieldMaker:
    def __init__(self, selector: Selector, query: pb.Query, served: list[Array] | None, genes: GeneChoice) -> None:
        self.findings: list[Finding] = []
        self.subsets: dict[str, GeneSubset] = {}  # By layer.
        self._selector = selector
        self._dataset = selector.dataset
        self._layer = selector.layer
        self._query = query
        self._served = served
        self._genes = genes

    def _present(self, what: Subject, track: Track) -> Track:
        lacking = [number for number, segment in enumerate(track.segments) if segment.read is None and segment.n_rows]
        if lacking and self._served is not None:
            touched = set(self._dataset.members_with(self._served))
            lacking = [number for number in lacking if self._dataset.members[number] in touched]
        if lacking:
            ids = some(self._dataset.members[number].id for number in lacking)
            cause = f" ({why})" if (why := self._dataset.why_left_out(what)) else ""
            raise Error(
                f"{what.kind} {what.name!r} is missing in {ids}{cause}; "
                "filter on feed_source, or give those sources the option layer"
            )
        return track

    def layer(self, field: str, name: str) -> Field:
        layer = self._dataset.layer(name)
        self._present(Subject("layer", name), self._dataset.matrix_track(layer))
        about = pb.Prepared.Field(name=field)
        if (cut := layer.axis.cut(self._genes.names)) is None:
            return self._matrix(about, layer, None, 0)
        if not (cut >= 0).any():
            raise Error(f"layer {name!r} has none of the genes of {self._layer!r}; give them one gene_key")
        if twice := repeated(layer.axis.stored.filter(cut >= 0)):
            self.findings.append(summed(twice))
        field_of_whole_rows = self._matrix(about, layer, cut, len(self._genes.names))
        # The number of detected genes is of a whole row.
        if not self._query.genes or DETECTED in self._query.obs or not is_worth_caching(cut):
            return field_of_whole_rows
        subset = self._dataset.gene_subset(layer, self._genes.names, self._genes.digest, self._selector.work)
        self.subsets[name] = subset
        return Field(about, subset.track, _subset_rows, uses=subset)

    def modality(self, asked: pb.Query.Modality) -> Field:
        modality = self._dataset.modality(asked.name)
        names = choose_features(modality, asked, self._query.zero_unknown_genes)
        about = pb.Prepared.Field(name=frames.MODALITIES + asked.name, features=names.to_pylist())
        return self._matrix(about, modality, modality.axis.cut(names), len(names))

    def _matrix(self, about: pb.Prepared.Field, matrix: JoinedMatrix, cut: Array | None, width: int) -> Field:
        """With a `cut`, rows are moved to so many columns as they are sent."""
        about.dtype = matrix.dtype.name
        about.packed = carrier(matrix.dtype).name
        track = self._dataset.matrix_track(matrix)
        if cut is None:
            return Field(about, track, as_stored)
        return Field(about, track, partial(_recut, cut, width, matrix.dtype), nbytes=cut.nbytes)

    def has_modality(self, name: str) -> Field:
        present = self._dataset.present(self._dataset.modality(name), self._selector.work)
        about = pb.Prepared.Field(name=frames.PRESENT + name, dtype=present.dtype.name)
        return Field(about, None, lambda rows: frames.numbers(present[rows]), row_bytes=1, uses=present)

    def array(self, name: str) -> Field:
        dtype, shape = self._dataset.array_type(name)
        about = pb.Prepared.Field(name=f"obsm/{name}", dtype=dtype.name, shape=shape)
        self._dataset.require_array(name, self._served)
        return Field(about, self._dataset.array_track(name), as_stored, self._dataset.array_digest(name))

    def column(self, name: str) -> Field:
        about = pb.Prepared.Field(name=f"obs/{name}")
        if name in (TOTAL, DETECTED) and self._layer is not None:
            about.dtype = "float64" if name == TOTAL else "int64"
            if (subset := self.subsets.get(self._layer)) is not None:
                return Field(about, subset.track, _subset_totals)
            return Field(
                about,
                self._dataset.matrix_track(self._dataset.layer(self._layer)),
                totals if name == TOTAL else _detected,
            )
        return self._held(about, self._selector.column(name))

    def labels(self, name: str) -> Field:
        return self._held(pb.Prepared.Field(name=f"labels/{name}"), self._selector.labels(name))

    def _held(self, about: pb.Prepared.Field, column: JoinedColumn) -> Field:
        about.dtype, about.nullable = column.values.dtype.name, column.mask is not None
        if column.labels is not None:
            about.labels = frames.table_bytes(pa.table({"label": column.labels}))
            selected = np.zeros(len(column.labels) + 1, np.uint8)
            for cells in self._served_slabs():
                selected[column.values[cells]] = 1
            about.selected = np.roll(selected, 1).tobytes()
        return Field(about, None, column.take, column.digest, column.values.itemsize, about.ByteSize())

    def _served_slabs(self) -> Iterator[Array | slice]:
        if self._served is None:
            return slabs(self._dataset.n_cells)
        return (rows[slab] for rows in self._served for slab in slabs(len(rows)))

    def text(self, name: str) -> Field:
        obs, work = self._dataset.obs, self._selector.work
        about, form = pb.Prepared.Field(name=f"text/{name}", dtype="str"), obs.text_form(name, work)
        if form.free:
            # Free text may be bulky, so it goes by page, and whether any is missing is not known in advance.
            about.nullable, categoricals = form.nullable, obs.categoricals(name, work)
            return Field(about, self._dataset.text_track(name), texts_of, uses=categoricals)
        labelled = self._selector.labels(name)
        texts = as_text(labelled.labels)
        column = JoinedColumn(labelled.values, texts)
        about.nullable = bool(column.values.min() < 0)
        longest = pc.max(pc.binary_length(texts)).as_py() or 0
        return Field(about, None, column.decoded, column.digest, 8 + longest, texts.nbytes, labelled)
