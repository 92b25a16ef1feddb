"""A dataset's matrices, arrays and texts, as tracks for the cache."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.findings import CELLS, Subject
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.encoder import MAX_HEADER
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_server.dataset.genes import Axis
from cellfeed_server.dataset.members import Member, View
from cellfeed_server.sources.base import CsrRows, Matrix, UnreadRows
from cellfeed_server.sources.matrices.scratch import Unchunked, band_fits_a_page
from cellfeed_server.store import packing
from cellfeed_server.store.records import Records, joined
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment
from cellfeed_server.store.whole_pass import WholePass

_TEXT_ROWS = 4096
_TEXT_BYTES = 256 << 10
_WRITTEN_BY_R = ("h5ad", "zarr", "loom", "h5mu", "mudata zarr", "hdf5 table")
TextReader = Callable[[Member, int, int], pa.Array]  # A source's texts, from a start to a stop.


def text_size(members: list[Member], name: str | None, get: TextReader) -> float:
    """A text's mean size, from the middles of a few sources."""
    holders = [member for member in members if member.n_cells and (name is None or name in member.source.obs.columns)]
    sizes = [0.0]
    for member in holders[:: max(1, len(holders) // 8)]:
        middle = member.n_cells // 2
        texts = get(member, middle, min(middle + 32, member.n_cells))
        sizes.append(pc.mean(pc.binary_length(texts)).as_py() or 0)
    return max(sizes) + 1


@dataclass(slots=True)
class _Once:
    """Calls do nothing once one has succeeded."""

    member: Member
    prepare: Callable[[], None]
    done: bool = False

    def __call__(self) -> None:
        if not self.done:
            with self.member.reading():
                self.prepare()
            self.done = True


def matrix_segment(member: Member, layer: str, axis: Axis, dtype: np.dtype[Any], store: Store) -> Segment:
    if layer not in member.views:
        return Segment(member.n_cells, None)
    return _view_segment(member, member.views[layer], layer, axis, dtype, store)


def modality_segment(member: Member, name: str, axis: Axis, dtype: np.dtype[Any], store: Store) -> Segment:
    """A source that lacks the modality gives empty rows."""
    if name in member.modalities:
        view = member.modalities[name]
        segment = _view_segment(member, view, f"modality\0{name}", axis, dtype, store)
        # A 10x file's sample is of all its types of feature.
        return replace(segment, row_bytes=min(segment.row_bytes, MAX_HEADER + dtype.itemsize * len(view.genes.names)))
    width = len(axis.stored)

    def read(rows: Array) -> Records:
        empty = CsrRows(np.zeros(len(rows) + 1, np.int64), np.empty(0, np.int32), np.empty(0, dtype))
        return packing.pack(empty, width, None, width, dtype)

    return Segment(member.n_cells, read, member.cache_file("empty rows", axis.digest, str(dtype)), MAX_HEADER)


def _view_segment(member: Member, view: View, layer: str, axis: Axis, dtype: np.dtype[Any], store: Store) -> Segment:
    matrix, _, genes, sample = view
    matrix = matrix.for_paging(sample.row_bytes)
    kernel_reads = matrix.kernel_reads and matrix.dtype == carrier(dtype)  # Widening values takes a whole block.
    n_columns, width = matrix.shape[1], len(axis.stored)

    def pack(block: CsrRows | UnreadRows) -> Records:
        return packing.refuse_na(packing.pack(block, n_columns, axis.mapping(genes, n_columns), width, dtype), dtype)

    def read(rows: Array) -> Records:
        with member.reading():
            if kernel_reads:
                return matrix.read_into(pack, rows)
            return joined([pack(block) for block in matrix.read_in_parts(rows)])

    file = member.cache_file("matrix", layer, genes.digest, axis.digest, str(dtype), *_na_mark(member, matrix.dtype))
    sizes = sample.row_bytes, sample.row_entries, matrix.chunk_rows
    if matrix.whole_pass:
        bands, guard = partial(_packed_bands, member, matrix, pack), partial(_passing, member, store)
        whole = WholePass(bands, guard, store.disk, file, member.n_cells, sample.row_bytes)
        return Segment(member.n_cells, whole.read, file, *sizes, prepare=whole.prepare, whole_pass=True)
    prepare: Callable[[], None] = _Once(member, matrix.prepare)
    return Segment(
        member.n_cells, read, file, *sizes, matrix.aligned, prepare, kernel_reads, matrix.whole_bands,
        remote=member.source.remote,
    )  # fmt: skip


def _na_mark(member: Member, stored: np.dtype[Any]) -> list[str]:
    """For a name in the disk cache. Under the bare name, earlier releases kept rows that may hold R's NA."""
    from_r = member.source.format in _WRITTEN_BY_R and stored.kind == "i" and stored.itemsize >= 4
    return ["no NA"] if from_r else []


@contextmanager
def _passing(member: Member, store: Store) -> Iterator[None]:
    with store.passes, member.reading():
        yield


def _packed_bands(member: Member, matrix: Matrix, pack: Callable[[CsrRows], Records]) -> Iterator[Records]:
    bands = matrix.bands()
    member.check()  # Before any row reaches the disk cache.
    return map(pack, bands)


def array_segment(member: Member, name: str, dtype: np.dtype[Any]) -> Segment:
    """A record is one cell's entry, in C order."""
    if name not in member.source.obsm:
        return Segment(member.n_cells, None)
    array = member.source.obsm[name]
    entries = math.prod(array.shape[1:])
    array = array if band_fits_a_page(array, entries) else Unchunked(array)

    def read(rows: Array) -> Records:
        with member.reading():
            data = array.take(rows).astype(dtype, copy=False) if entries else np.empty(0, dtype)
        return Records(np.arange(len(rows) + 1) * entries * dtype.itemsize, data.reshape(-1).view(np.uint8))

    file = member.cache_file("obsm", name, str(dtype), *_na_mark(member, array.dtype))
    sizes = entries * dtype.itemsize, entries, max(1, min(array.chunk, member.n_cells))
    return Segment(
        member.n_cells, read, file, *sizes, prepare=_Once(member, array.prepare), remote=member.source.remote
    )


def text_segment(member: Member, name: str | None, row_bytes: float, get: TextReader) -> Segment:
    """A record is empty for a missing value, and else one byte and the text. None stands for the cells' names."""
    chunk = int(min(_TEXT_ROWS, _TEXT_BYTES / row_bytes + 1))

    def read(rows: Array) -> Records:
        parts = np.split(rows, np.flatnonzero(np.diff(rows // chunk)) + 1)
        texts = pa.concat_arrays([get(member, int(part[0]), int(part[-1]) + 1).take(part - part[0]) for part in parts])
        mark, nothing = pa.scalar("+", pa.large_string()), pa.scalar("", pa.large_string())
        _, offsets, data = pc.binary_join_element_wise(mark, texts, nothing).fill_null("").buffers()
        return Records(np.frombuffer(offsets, np.int64, len(rows) + 1), np.frombuffer(data or b"", np.uint8))

    subject = CELLS if name is None else Subject("column", name)
    findings = (one for one in member.source.findings if member.as_served(one.subject) == subject)
    read_as = {one.code for one in findings} & {"read_as"}  # Such a column was once cached as it is stored.
    file = member.cache_file("text", repr(name), *(() if name is None else member.obs_changes), *read_as)
    return Segment(member.n_cells, read, file, row_bytes, row_bytes, chunk, remote=member.source.remote)


def texts_of(records: Records) -> pa.Array:
    n, buffers = len(records.offsets) - 1, [None, pa.py_buffer(records.offsets), pa.py_buffer(records.data)]
    present = pa.array(np.diff(records.offsets) > 0)
    texts = pc.utf8_replace_slice(pa.Array.from_buffers(pa.large_string(), n, buffers), 0, 1, "")
    return pc.if_else(present, texts, pa.scalar(None, pa.large_string()))
