"""The memory of a run of batches, and each batch's piece of it.

Memory is used again once the caller has let go of it. Fresh memory costs a page fault for every 4 KiB, more than
unpacking into it, and the trainer's allocator is not ours to tune.

A run's large arrays are not copied for its batches: each batch borrows its span. If the caller keeps one for long, the
pages around it go back to the system.
"""

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Exhausted, size_text
from cellfeed_proto.native import Array, address

_SMALL = 128 << 10  # A smaller array is left to NumPy's allocator.
_LEAST_BORROWED = _SMALL // 2  # A smaller piece is copied.
_ADVISE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Allocation:
    __slots__ = ("memory", "size", "start")

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.start = address(memory)
        self.size = len(memory)


def _pageable(size: int) -> Array:
    return np.empty(size + size // 8, np.uint8)


class BufferPool:
    """Spare allocations. It has no lock, since arrays die in any thread and at any moment: each list call is atomic."""

    # Arrays also die at exit, when a module's own names are gone.
    _FEW = 6  # Allocations, which are kept during a pass whatever their size.
    _MOST = 64
    _SPARE_BYTES = 96 << 20  # During a pass.
    _KEPT_BYTES = 32 << 20  # After it, and beside new memory.

    def __init__(self, allocate: Callable[[int], Array] = _pageable) -> None:
        self._allocate = allocate
        self._free: list[_Allocation] = []

    def take(self, size: int) -> _Allocation:
        # The allocation freed last is the likeliest to be in the processor's cache.
        for allocation in self._free[::-1]:
            if size <= allocation.size <= 2 * size:
                try:
                    self._free.remove(allocation)
                except ValueError:  # Another thread was quicker.
                    continue
                return allocation
        self.trim()  # What is spare did not fit, and should not pile up beside new memory.
        return _Allocation(self._allocate(size))

    def give_back(self, allocation: _Allocation) -> None:
        self._free.append(allocation)
        del self._free[: -self._MOST]
        if len(self._free) * allocation.size > self._SPARE_BYTES:  # An estimate, since this runs for every array.
            self.trim(self._SPARE_BYTES, self._FEW)

    def trim(self, most_bytes: int = _KEPT_BYTES, spared: int = 0) -> None:
        """Lets go of the oldest allocations."""
        while len(self._free) > spared and sum([each.size for each in self._free]) > most_bytes:
            del self._free[:1]


PAGEABLE = BufferPool()  # It outlives a pass, so that the next starts with spare memory.


def _interface(start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    return {"version": 3, "data": (start, False), "shape": shape, "typestr": dtype.str}


class Lease:
    """Every view and tensor of an array made from this keeps it alive, so at its death the memory is free."""

    __slots__ = ("__array_interface__", "__weakref__", "_allocation", "_lent", "_pool", "_shrunk")
    # Loans also die at exit, when a module's own names are gone.
    _PAGE = mmap.PAGESIZE
    _DISCARD = mmap.MADV_DONTNEED
    _madvise = _ADVISE(("madvise", ctypes.CDLL(None)))

    def __init__(self, allocation: _Allocation, pool: BufferPool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._allocation = allocation
        self._pool = pool
        self._lent: list[tuple[int, int]] = []  # Spans of addresses. Each list call is atomic.
        self._shrunk = False
        self.__array_interface__ = _interface(allocation.start, shape, dtype)

    def lend(self, start: int, stop: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """The array between these addresses, which no other loan may overlap."""
        self._lent.append((start, stop))
        return np.asarray(_Loan(self, (start, stop), _interface(start, shape, dtype)))

    def take_back(self, span: tuple[int, int]) -> None:
        self._lent.remove(span)
        if self._shrunk and (others := self._lent.copy()):  # The whole gap, or the pages at its edges would stay.
            first = self._allocation.start
            start = max((stop for _, stop in others if stop <= span[0]), default=first)
            stop = min((start for start, _ in others if start >= span[1]), default=first + self._allocation.size)
            self._advise(start, stop, self._DISCARD)

    def shrink(self) -> None:
        """From now on, only what is lent holds memory. The rest reads as zeros, so nothing more may be lent."""
        if not self._lent:
            return  # It may be dying in another thread, with its memory already back in the pool.
        self._shrunk = True
        start = self._allocation.start
        end = start + self._allocation.size
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Or Linux would in time fill the gaps again.
            self._advise(start, end, mmap.MADV_NOHUGEPAGE)
        for first, last in sorted(self._lent):
            self._advise(start, first, self._DISCARD)
            start = last
        self._advise(start, end, self._DISCARD)

    def _advise(self, start: int, stop: int, advice: int) -> None:
        """On the whole pages between two addresses."""
        start = -(-start // self._PAGE) * self._PAGE
        stop = stop // self._PAGE * self._PAGE
        if start < stop:
            self._madvise(start, stop - start, advice)

    def __del__(self) -> None:
        if not self._shrunk:
            self._pool.give_back(self._allocation)


class _Loan:
    __slots__ = ("__array_interface__", "_lease", "_span")

    def __init__(self, lease: Lease, span: tuple[int, int], interface: dict[str, Any]) -> None:
        self._lease = lease
        self._span = span
        self.__array_interface__ = interface

    def __del__(self) -> None:
        self._lease.take_back(self._span)


class Cut(NamedTuple):
    """Where a run's batches lie along the first axis of an array."""

    edges: Array
    shapes: list[tuple[int, ...]] | None = None  # Of the pieces, if the array is flat and they are not.

    @classmethod
    def whole(cls, length: int) -> "Cut":
        return cls(np.array([0, length]))

    @property
    def batches(self) -> int:
        return len(self.edges) - 1

    def offsets(self, offsets: Array) -> tuple[Array, "Cut"]:
        """From the offsets of a run's rows, each batch's own, which start at 0; and where those lie."""
        edges = self.edges + np.arange(len(self.edges))
        batch = np.arange(self.batches).repeat(edges[1:] - edges[:-1])
        return offsets[np.arange(len(batch)) - batch] - offsets[self.edges][batch], Cut(edges)

    def views(self, values: Array) -> Callable[[int], Array]:
        """Gives a batch's piece by its number. It keeps all of `values` alive."""
        edges = self.edges.tolist()
        if (shapes := self.shapes) is None:
            return lambda number: values[edges[number] : edges[number + 1]]
        return lambda number: values[edges[number] : edges[number + 1]].reshape(shapes[number])


class Buffers:
    """The arrays of one run."""

    def __init__(self, pool: BufferPool = PAGEABLE) -> None:
        self._pool = pool
        self.taken = 0  # Bytes, in all.
        self.lenders: list[weakref.ref[Lease]] = []  # They may be shrunk once no more pieces will be asked for.

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        self.taken += size
        if size < _SMALL:
            return np.empty(shape, dtype)
        if size > limits.BATCH_BYTES:
            raise _too_large(size, f"past the limit of {size_text(limits.BATCH_BYTES)}")
        try:
            return np.asarray(Lease(self._pool.take(size), self._pool, shape, dtype))
        except (MemoryError, OSError):
            raise _too_large(size, "for which this process has no memory") from None

    def pieces(self, values: Array, cut: Cut) -> Callable[[int], Array]:
        """Gives a batch's piece by its number, once. Keeping it does not keep the others."""
        view = cut.views(values)
        if cut.batches == 1:
            return view
        if values.nbytes < _LEAST_BORROWED * cut.batches:
            return lambda number: view(number).copy()
        if (lease := _lease_of(values)) is None:
            pooled = self.empty(values.shape, values.dtype)
            pooled[...] = values
            return self.pieces(pooled, cut)
        self.lenders.append(weakref.ref(lease))
        bounds = (address(values) + cut.edges * values.strides[0]).tolist()
        shapes = cut.shapes or [(length, *values.shape[1:]) for length in np.diff(cut.edges).tolist()]
        return partial(_borrow, lease, bounds, shapes, values.dtype)


def _lease_of(values: Array) -> Lease | None:
    owner: Any = values
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, Lease) and values.flags.c_contiguous else None


def _borrow(lease: Lease, bounds: list[int], shapes: list[tuple[int, ...]], dtype: np.dtype[Any], number: int) -> Array:
    return lease.lend(bounds[number], bounds[number + 1], shapes[number], dtype)


def shrink(lenders: "list[weakref.ref[Lease]]") -> None:
    for lender in lenders:
        if (lease := lender()) is not None:
            lease.shrink()


def _too_large(size: int, why: str) -> Exhausted:
    return Exhausted(
        f"an array of a batch would take {size_text(size)}, {why}; "
        "lower batch_size or max_length, pass fewer genes, or choose a sparse layout"
    )


class Growing:
    """An array that is appended to in place, so that it never takes much more memory than its contents."""

    def __init__(self, dtype: Any, entry: tuple[int, ...] = ()) -> None:
        self.array: Array = np.empty((0, *entry), dtype)

    def append(self, values: Array) -> None:
        """No view of `array` may be alive."""
        length = len(self.array)
        self.array.resize((length + len(values), *self.array.shape[1:]), refcheck=False)
        self.array[length:] = values
