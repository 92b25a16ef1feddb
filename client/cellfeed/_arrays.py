"""Sparse matrices while they are worked on: from packed rows, to another type, and to dense rows or coordinates."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed._memory import Buffers, Cut
from cellfeed._transport.rows import malformed
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array, Pointer, brief_kernel, item_size, keep_alive, kernel, ptr, start_of
from cellfeed_proto.rowcodec.decoder import UNSCALED, Scaling, decode_rows, decode_scratch
from cellfeed_proto.rowcodec.forms import count_rows
from cellfeed_proto.rowcodec.lanes import copy_nontemporal, fence


class Csr(NamedTuple):
    """int64 offsets, ascending int32 columns, and values that are not zero."""

    indptr: Array
    columns: Array
    values: Array

    def keep(self, kept: Array) -> "Csr":
        """Without the entries where `kept` is false."""
        before = np.concatenate(([0], np.cumsum(kept)))
        return Csr(before[self.indptr], self.columns[kept], self.values[kept])

    def without_zeros(self) -> "Csr":
        return self if self.values.all() else self.keep(self.values != 0)

    def dense(self, width: int, buffers: Buffers) -> Array:
        out = buffers.empty((len(self.indptr) - 1, width), self.values.dtype)
        bits = f"u{out.itemsize}"
        _scatter(self.indptr, self.columns, self.values.view(bits), out.view(bits))
        return out

    def coordinates(self, cut: Cut, buffers: Buffers) -> tuple[Array, Cut]:
        """Each batch's rows and then its columns, and where those lie."""
        out = buffers.empty((2 * len(self.columns),), np.int64)
        _coordinates(self.indptr, self.columns, cut.edges, out)
        entries = self.indptr[cut.edges]
        return out, Cut(2 * entries, [(2, count) for count in np.diff(entries).tolist()])


def unpack(
    addresses: Array, sizes: Array, packed: Any, width: int, dtype: Any, buffers: Buffers, by: Scaling = UNSCALED
) -> Csr:
    """Packed rows, whose wide values are of type `packed`, with values of `dtype`. Only float32 may be scaled."""
    indptr = np.empty(len(sizes) + 1, np.int64)
    entries, longest = _measure(addresses, sizes, indptr)
    if entries >= 0:
        matrix = Csr(indptr, buffers.empty((entries,), np.int32), buffers.empty((entries,), dtype))
        like = np.empty(0, packed)
        scratch = decode_scratch(longest)
        sound, zeros = decode_rows(addresses, sizes, like, width, *matrix, scratch, by, nontemporal=True)
        if sound:
            return matrix.without_zeros() if zeros else matrix
    raise malformed("a packed row is inconsistent, or has a gene out of range")


def load_usual_decoder() -> None:
    """For float32, as most data is stored. On a first run this compiles it."""
    no_rows = np.empty(0, np.int64)
    unpack(no_rows, no_rows, "float32", 1, "float32", Buffers())


def cast(values: Array, dtype: str, what: str) -> Array:
    """Floats round; any other change of value raises. bfloat16, which NumPy lacks, stays in float32."""
    if values.dtype.name == dtype:
        return values
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            import torch

            result = torch.from_numpy(values).to(torch.bfloat16).float().numpy()
        else:
            result = values.astype(dtype)
        wrong = np.isinf(result) if result.dtype.kind == "f" else result != values
    if result.dtype.kind == "f" and wrong.any():
        wrong &= np.isfinite(values)
    elif result.dtype.kind in "iu" and values.dtype.kind == "f":
        wrong |= values >= float(np.iinfo(result.dtype).max + 1)
    if wrong.any():
        raise Error(
            f"{what} holds {values[wrong][0]}, which overflows or does not fit dtype {dtype}; choose a wider dtype"
        )
    return result


@brief_kernel
def _measure(addresses: Array, sizes: Array, indptr: Array) -> tuple[int, int]:
    """Fills `indptr`. Gives the number of entries, or -1 if a row is malformed, and the most in a row."""
    if not count_rows(addresses, sizes, indptr):
        return -1, 0
    longest = 0
    for row in range(len(sizes)):
        longest = max(longest, indptr[row + 1] - indptr[row])
    return indptr[len(sizes)], longest


@kernel
def write_row(out: Pointer, row: int, width: int, source: Pointer) -> None:
    """Around the processor's caches, which a dense batch is too large for. The caller ends with `fence`."""
    copy_nontemporal(start_of(ptr(out, row * width)), start_of(source), width * item_size(out))


@kernel
def _scatter(indptr: Array, all_columns: Array, all_values: Array, out: Array) -> None:
    memory = np.zeros(out.shape[1], out.dtype)
    line = ptr(memory, 0)
    columns = ptr(all_columns, 0)
    values = ptr(all_values, 0)
    for row in range(out.shape[0]):
        for i in range(indptr[row], indptr[row + 1]):
            line[columns[i]] = values[i]
        write_row(ptr(out, 0), row, out.shape[1], line)
        for i in range(indptr[row], indptr[row + 1]):
            line[columns[i]] = 0
    fence()
    keep_alive(memory)


@kernel
def _coordinates(indptr: Array, columns: Array, edges: Array, out: Array) -> None:
    for batch in range(len(edges) - 1):
        start = indptr[edges[batch]]
        stop = indptr[edges[batch + 1]]
        for row in range(edges[batch], edges[batch + 1]):
            out[start + indptr[row] : start + indptr[row + 1]] = row - edges[batch]
        for i in range(start, stop):
            out[stop + i] = columns[i]
