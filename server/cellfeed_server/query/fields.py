"""The columns of a stream's frames: what each one is, and how it is filled."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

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
from cellfeed_server.arrow import as_text
from cellfeed_server.dataset import gene_subsets as subsets
from cellfeed_server.dataset import tracks
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.genes import repeated, summed
from cellfeed_server.dataset.obs import DETECTED, TOTAL
from cellfeed_server.query.gene_choice import choose_genes
from cellfeed_server.query.modalities import choose_features, refuse_unmarked_cells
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


def as_stored(records: Records) -> pa.Array:
    return frames.records(records.offsets, records.data)


def totals(records: Records) -> pa.Array:
    assert records.totals is not None
    return frames.numbers(records.totals)


def _subset_rows(records: Records) -> pa.Array:
    return as_stored(subsets.rows_in(records))


def _subset_totals(records: Records) -> pa.Array:
    return frames.numbers(subsets.totals_in(records))


def _detected(records: Records) -> pa.Array:
    return frames.numbers(packing.detected(records))


def _recut(about: pb.Prepared.Field, track: Track, cut: Array, width: int) -> Field:
    dtype = np.dtype(about.dtype)
    return Field(about, track, lambda records: as_stored(packing.recut(records, cut, width, dtype)), nbytes=cut.nbytes)


class Fields:
    """`served` is lists of ascending rows that cover all that the stream may hold, or None for every cell."""

    def __init__(self, selector: Selector, query: pb.Query, served: list[Array] | None) -> None:
        names = [query.layers, query.obsm, query.obs, query.labels, query.text]
        limits.within("the number of fields", sum(map(len, names)) + len(query.modalities), limits.FIELDS)
        self._selector, self._dataset, self._layer, self._served = selector, selector.dataset, selector.layer, served
        self.genes = choose_genes(self._dataset, query, self._layer, selector.work)
        self.findings: list[Finding] = []
        self.subsets: dict[str, subsets.GeneSubset] = {}  # By layer.
        self._may_cache_cut_rows = bool(query.genes) and DETECTED not in query.obs  # That counts a whole row's genes.
        if self._layer is not None:
            refuse_unmarked_cells(self._dataset, query, served)
        self.fields = [] if self._layer is None else [self._matrix("X", self._layer)]
        makers = (
            lambda name: self._matrix(f"layers/{name}", name),
            self._array,
            self._column,
            self._labels,
            self._text,
        )
        self.fields += [make(name) for make, group in zip(makers, names, strict=True) for name in dict.fromkeys(group)]
        for asked in {modality.name: modality for modality in query.modalities}.values():
            self.fields += [self._modality(asked, query.zero_unknown_genes), self._has_modality(asked.name)]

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

    def _matrix(self, field: str, name: str) -> Field:
        layer, track = (
            self._dataset.layer(name),
            self._present(Subject("layer", name), self._dataset.matrix_track(name)),
        )
        about = pb.Prepared.Field(name=field, dtype=layer.dtype.name, packed=carrier(layer.dtype).name)
        cut, width = layer.axis.cut(self.genes.names), len(self.genes.names)
        if cut is None:
            return Field(about, track, as_stored)
        if not (cut >= 0).any():
            raise Error(f"layer {name!r} has none of the genes of {self._layer!r}; give them one gene_key")
        if twice := repeated(layer.axis.stored.filter(cut >= 0)):
            self.findings.append(summed(twice))
        if self._may_cache_cut_rows and subsets.is_worth_caching(cut):
            subset = self.subsets[name] = self._dataset.gene_subset(name, cut, width, self._selector.work)
            return Field(about, subset.track, _subset_rows, uses=subset)
        return _recut(about, track, cut, width)

    def _modality(self, asked: pb.Query.Modality, zero_unknown: bool) -> Field:
        modality, track = self._dataset.modality(asked.name), self._dataset.modality_track(asked.name)
        names = choose_features(modality, asked, zero_unknown)
        cut = modality.axis.cut(names)
        about = pb.Prepared.Field(name=frames.MODALITIES + asked.name, features=names.to_pylist())
        about.dtype, about.packed = modality.dtype.name, carrier(modality.dtype).name
        return Field(about, track, as_stored) if cut is None else _recut(about, track, cut, len(names))

    def _has_modality(self, name: str) -> Field:
        present = self._dataset.present(name, self._selector.work)
        about = pb.Prepared.Field(name=frames.PRESENT + name, dtype=present.dtype.name)
        return Field(about, None, lambda rows: frames.numbers(present[rows]), row_bytes=1, uses=present)

    def _array(self, name: str) -> Field:
        dtype, shape = self._dataset.array_type(name)
        about = pb.Prepared.Field(name=f"obsm/{name}", dtype=dtype.name, shape=shape)
        track = self._present(Subject("obsm", name), self._dataset.array_track(name))
        return Field(about, track, as_stored)

    def _column(self, name: str) -> Field:
        about = pb.Prepared.Field(name=f"obs/{name}")
        if name in (TOTAL, DETECTED) and self._layer is not None:
            about.dtype = "float64" if name == TOTAL else "int64"
            if (subset := self.subsets.get(self._layer)) is not None:
                return Field(about, subset.track, _subset_totals)
            return Field(about, self._dataset.matrix_track(self._layer), totals if name == TOTAL else _detected)
        return self._held(about, self._selector.column(name))

    def _labels(self, name: str) -> Field:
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

    def _text(self, name: str) -> Field:
        obs, work = self._dataset.obs, self._selector.work
        about, form = pb.Prepared.Field(name=f"text/{name}", dtype="str"), obs.text_form(name, work)
        if form.free:
            # Free text may be bulky, so it goes by page, and whether any is missing is not known in advance.
            about.nullable, categoricals = form.nullable, obs.categoricals(name, work)
            return Field(about, self._dataset.text_track(name), tracks.texts_of, uses=categoricals)
        labelled = self._selector.labels(name)
        texts = as_text(labelled.labels)
        column = JoinedColumn(labelled.values, texts)
        about.nullable = bool(column.values.min() < 0)
        longest = pc.max(pc.binary_length(texts)).as_py() or 0
        return Field(about, None, column.decoded, column.digest, 8 + longest, texts.nbytes, labelled)

    def digest(self) -> str:
        parts = (part for field in self.fields for part in (field.about.SerializeToString(), field.digest))
        return digest(self.genes.digest, *parts)
