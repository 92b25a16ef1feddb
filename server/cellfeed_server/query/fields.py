"""The columns of a stream's frames: what each one is, and how it is filled."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import frames, limits
from cellfeed_proto.errors import Error, nearest, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset import tracks
from cellfeed_server.dataset.columns import Column
from cellfeed_server.dataset.dataset import DETECTED, NAME, SOURCE, TOTAL, Dataset, Work
from cellfeed_server.dataset.genes import places, repeated
from cellfeed_server.dataset.text import as_text, text_digest
from cellfeed_server.sources.notes import Subject
from cellfeed_server.store import packing
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Track

_FEW_GENES = 0.2  # Two lists that share less than this probably name genes in different ways.


class Field(NamedTuple):
    """`fill` takes a frame's records of `track` or, with no track, its row numbers."""

    about: pb.Prepared.Field
    track: Track | None
    fill: Callable[..., pa.Array]
    digest: str = ""
    row_bytes: int = 8
    nbytes: int = 0


class _TextForm(NamedTuple):
    free: bool  # Some source stores it as strings, not as labels or numbers.
    nullable: bool
    nbytes: int = 0


def as_stored(records: Records) -> pa.Array:
    return frames.records(records.offsets, records.data)


def totals(records: Records) -> pa.Array:
    assert records.totals is not None
    return frames.numbers(records.totals)


def _detected(records: Records) -> pa.Array:
    return frames.numbers(packing.detected(records))


class Fields:
    """`served` is every row that the stream may hold, or None for all."""

    def __init__(self, dataset: Dataset, query: pb.Query, layer: str | None, served: Array | None, work: Work) -> None:
        limits.within("the number of genes", len(query.genes), limits.GENES)
        names = [query.layers, query.obsm, query.obs, query.labels, query.text]
        limits.within("the number of fields", sum(map(len, names)), limits.FIELDS)
        self._dataset, self._layer, self._served, self._work = dataset, layer, served, work
        self.warnings: list[str] = []
        self.genes = pa.array([], pa.large_string())
        self.fields: list[Field] = []
        if layer is not None:
            self.genes = self._genes(layer, list(query.genes), query.zero_unknown_genes)
            self.fields.append(self._matrix("X", layer))
        elif query.layers or query.genes:
            raise Error("layers= and genes= follow the gene axis of layer, which is None; give a layer")
        makers = (
            lambda name: self._matrix(f"layers/{name}", name),
            self._array,
            self._column,
            self._labels,
            self._text,
        )
        self.fields += [make(name) for make, group in zip(makers, names, strict=True) for name in dict.fromkeys(group)]

    def _genes(self, layer: str, asked: list[str], zero_unknown: bool) -> pa.Array:
        axis = self._dataset.layer(layer).axis
        wanted = pa.array(asked, pa.large_string())
        if not asked or wanted.equals(axis.names):
            return axis.names
        if twice := repeated(wanted):
            raise Error(f"genes lists {some(twice)} more than once; list each gene once")
        unknown = wanted.filter(places(wanted, axis.names) < 0).to_pylist()
        if unknown and (not zero_unknown or len(unknown) == len(asked)):
            hint = nearest(unknown[0], axis.names.to_pylist())
            hint = hint if hint.startswith("did") else f"its genes are named like {some(axis.names[:3].to_pylist())}."
            remedy = (
                "Check gene_key" if len(unknown) == len(asked) else "Pass unknown_genes='zero' to keep them as zeros"
            )
            raise Error(f"layer {layer!r} lacks {len(unknown):,} of the genes: {some(unknown)}; {hint} {remedy}")
        if len(asked) - len(unknown) < _FEW_GENES * min(len(asked), len(axis.names)):
            self.warnings.append(
                f"layer {layer!r} has only {len(asked) - len(unknown):,} of the {len(asked):,} genes, and the rest are "
                f"zero; its own are named like {some(axis.names[:3].to_pylist())}, so check gene_key"
            )
        return wanted

    def _present(self, what: Subject, track: Track) -> Track:
        lacking = [number for number, segment in enumerate(track.segments) if segment.read is None and segment.n_rows]
        if lacking and self._served is not None:
            touched = set(np.unique(np.searchsorted(track.segment_starts, self._served, "right") - 1).tolist())
            lacking = [number for number in lacking if number in touched]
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
        cut, width = layer.axis.cut(self.genes), len(self.genes)
        if cut is None:
            return Field(about, track, as_stored)
        if not (cut >= 0).any():
            raise Error(f"layer {name!r} has none of the genes of {self._layer!r}; give them one gene_key")
        if summed := repeated(layer.axis.stored.filter(cut >= 0)):
            self.warnings.append(f"layer {name!r} has several columns named {some(summed)}; each name's are summed")
        return Field(about, track, lambda records: as_stored(packing.recut(records, cut, width, layer.dtype)))

    def _array(self, name: str) -> Field:
        dtype, shape = self._dataset.array_type(name)
        about = pb.Prepared.Field(name=f"obsm/{name}", dtype=dtype.name, shape=shape)
        track = self._present(Subject("obsm", name), self._dataset.array_track(name))
        return Field(about, track, as_stored)

    def _column(self, name: str) -> Field:
        about = pb.Prepared.Field(name=f"obs/{name}")
        if name in (TOTAL, DETECTED) and self._layer is not None:
            about.dtype = "float64" if name == TOTAL else "int64"
            return Field(about, self._dataset.matrix_track(self._layer), totals if name == TOTAL else _detected)
        return self._held(about, self._dataset.column(name, self._layer, self._work))

    def _labels(self, name: str) -> Field:
        column = self._dataset.column(name, self._layer, self._work).as_labels()
        return self._held(pb.Prepared.Field(name=f"labels/{name}"), column)

    def _held(self, about: pb.Prepared.Field, column: Column) -> Field:
        about.dtype, about.nullable = column.values.dtype.name, column.mask is not None
        if column.labels is not None:
            about.labels = frames.table_bytes(pa.table({"label": column.labels}))
            selected = np.zeros(len(column.labels) + 1, np.uint8)
            selected[column.values if self._served is None else column.values[self._served]] = 1
            about.selected = np.roll(selected, 1).tobytes()
        return Field(about, None, column.take, column.digest, column.values.itemsize, column.nbytes)

    def _text(self, name: str) -> Field:
        dataset = self._dataset
        dataset.require_column(name)
        about = pb.Prepared.Field(name=f"text/{name}", dtype="str")
        form = _TextForm(True, False) if name == NAME else dataset.memo.get(("text", name), partial(self._form, name))
        if form.free and name not in (SOURCE, TOTAL, DETECTED):
            # Free text may be bulky, so it goes by page, and whether any is missing is not known in advance.
            about.nullable = form.nullable
            return Field(about, dataset.text_track(name), tracks.texts_of)
        column = dataset.column(name, self._layer, self._work).as_labels()
        column = Column(column.values, as_text(column.labels))
        about.nullable = bool(column.missing().any())
        longest = pc.max(pc.binary_length(column.labels)).as_py() or 0
        return Field(about, None, column.decoded, column.digest, 8 + longest, column.nbytes)

    def _form(self, name: str) -> _TextForm:
        free = nullable = False
        for done, member in enumerate(self._dataset.members):
            self._work.advance(done, len(self._dataset.members))
            stored = member.column(name, 0, 0) if name in member.source.obs.columns else None
            plain = stored is not None and stored.array.type in (pa.string(), pa.large_string())
            free |= plain
            # Every column of a SOMA table may hold nulls.
            nullable |= stored is None or not plain or stored.nullable or member.source.format == "soma"
        return _TextForm(free, nullable)

    def measured(self, prepared: pb.Prepared) -> None:
        """Fills in which genes each source has. Sources are in the order of `feed_source`'s labels."""
        known: dict[str, int] = {}
        for member in sorted(self._dataset.members, key=lambda member: member.id):
            view = member.views.get(self._layer) if self._layer is not None else None
            mark = view.genes.digest if view else ""
            if mark not in known:
                known[mark] = len(known)
                has = places(self.genes, view.genes.names) >= 0 if view else np.zeros(len(self.genes), np.bool_)
                if view and self._layer is not None:
                    has &= places(self.genes, self._dataset.layer(self._layer).axis.names) >= 0
                prepared.measured.append(np.packbits(has).tobytes())
            prepared.sources.append(member.id)
            prepared.source_axis.append(known[mark])

    def digest(self) -> str:
        parts = (part for field in self.fields for part in (field.about.SerializeToString(), field.digest))
        return digest(text_digest(self.genes), *parts)
