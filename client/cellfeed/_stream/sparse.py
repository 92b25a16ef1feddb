"""A batch's matrix while it is being worked on."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed._stream.buffers import Buffers
from cellfeed._stream.rows import malformed
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array, at, keep_alive, kernel, ptr, start_of
from cellfeed_proto.rowcodec import forms as rows
from cellfeed_proto.rowcodec.lanes import prefetch
from cellfeed_proto.rowcodec.lines import fence, stream_columns, stream_copy, stream_halves
from cellfeed_proto.rowcodec.scaling import LOOKED_UP, UNSCALED, Scaling, fill_table, scale_row, scaled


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

    def coordinates(self, buffers: Buffers) -> Array:
        out = buffers.empty((2, len(self.columns)), np.int64)
        _coordinates(self.indptr, self.columns, out)
        return out


def unpack(
    addresses: Array, sizes: Array, packed: Any, width: int, dtype: Any, buffers: Buffers, by: Scaling = UNSCALED
) -> Csr:
    """Packed rows, whose wide values are of type `packed`, with values of `dtype`. Only float32 may be scaled."""
    indptr = np.empty(len(sizes) + 1, np.int64)
    if rows.count_rows(addresses, sizes, indptr):
        shape = (int(indptr[-1]),)
        matrix = Csr(indptr, buffers.empty(shape, np.int32), buffers.empty(shape, dtype))
        like, single = np.empty(0, packed), matrix.values.dtype == np.float32
        sound, zeros = _unpack(addresses, sizes, like, width, *matrix, single, *by)
        if sound:
            return matrix.without_zeros() if zeros else matrix
    raise malformed("a packed row is inconsistent, or has a gene out of range")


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


@kernel
def _reset(array: Array, patches: int, count: int, value: int) -> None:
    for i in range(count):
        ptr(array, 0)[at(patches, np.uint16)[2 * i]] = value


@kernel
def _unpack(
    addresses: Array, sizes: Array, like: Array, width: int, indptr: Array, columns: Array, values: Array,
    single: bool, factors: Array, log: bool,
) -> tuple[bool, bool]:  # fmt: skip
    """Whether the rows are sound, and whether scaling made a zero. `single` is for float32.

    The usual forms go straight to memory, and the others by way of one row's room.
    """
    longest, item = np.diff(indptr).max() if len(sizes) else 0, values.itemsize
    row_columns, row_values = np.empty(longest, np.int32), np.empty(longest, values.dtype)
    steps, large = np.ones(longest, np.int32), np.zeros(longest, np.float32)  # Patched for each row, then reset.
    table, zeros = np.zeros(LOOKED_UP, np.float32), False
    entries = start_of(table) if len(factors) else 0
    for row in range(len(sizes)):
        if not sizes[row]:
            continue
        if row + 1 < len(sizes):
            prefetch(addresses[row + 1], sizes[row + 1])
        n, genes, counts = rows.sections(addresses[row], sizes[row], like.itemsize, width)
        if not n:
            return False, zeros
        target = start_of(columns) + 4 * indptr[row]
        prefetch(target + 4 * n, 1)
        if genes.form == rows.GAPS:
            if not rows.add_wide_gaps(genes, n, ptr(steps, 0)):
                return False, zeros
            if stream_columns(target, genes.start, start_of(steps), n) >= width:
                return False, zeros
            _reset(steps, genes.start + n, genes.extras, 1)
        elif rows.decode_columns(genes, n, width, ptr(row_columns, 0)):
            stream_copy(target, start_of(row_columns), 4 * n)
        else:
            return False, zeros

        target, half = start_of(values) + item * indptr[row], (n + 1) // 2
        prefetch(target + item * half, 1)
        prefetch(target + item * n, 1)
        if counts.form == rows.HALVES and single:
            if not rows.put_large_values(counts, n, ptr(large, 0)):
                return False, zeros
            if len(factors):
                fill_table(ptr(table, 0), factors[row], log)
                zeros |= table[1] == 0
                patches = at(counts.start + half, np.uint16)
                for i in range(counts.extras):
                    large[patches[2 * i]] = scaled(np.int64(patches[2 * i + 1]), factors[row], log)
            stream_halves(target, counts.start, 0, entries, start_of(large), half)
            stream_halves(target + 4 * half, counts.start, 4, entries, start_of(large) + 4 * half, n - half)
            _reset(large, counts.start + half, counts.extras, 0)
        elif rows.decode_values(counts, n, like, ptr(row_values, 0)):
            if len(factors):
                zeros |= scale_row(at(start_of(row_values), np.float32), n, factors[row], log, ptr(table, 0))
            stream_copy(target, start_of(row_values), item * n)
        else:
            return False, zeros
    fence()
    keep_alive((row_columns, row_values, steps, large, table))
    return True, zeros


@kernel
def _scatter(indptr: Array, columns: Array, values: Array, out: Array) -> None:
    for row in range(out.shape[0]):
        target = ptr(out, row * out.shape[1])
        for column in range(out.shape[1]):
            target[column] = 0
        for i in range(indptr[row], indptr[row + 1]):
            target[columns[i]] = values[i]


@kernel
def _coordinates(indptr: Array, columns: Array, out: Array) -> None:
    for row in range(len(indptr) - 1):
        out[0, indptr[row] : indptr[row + 1]] = row
    for i in range(len(columns)):
        out[1, i] = columns[i]
