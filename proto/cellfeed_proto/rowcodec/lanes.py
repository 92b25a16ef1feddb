"""Vector and cache instructions that the compiler does not find by itself. LLVM fits them to each processor.

The decoder's inner loops write 64 bytes at a time, and the ends of a run one by one. `nontemporal` is True for stores
that go around the processor's caches, and None for ordinary ones. It is None rather than False so that the choice is
part of a kernel's signature, and made when it compiles. Non-temporal stores must fill whole, aligned cache lines, and
end with `fence`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cellfeed_proto.native import Pointer, at, copy, kernel, ptr, trailing_zeros

INT = ir.IntType(32)
INTS = ir.VectorType(INT, 16)
FIND_SLACK = 64  # Entries past the end of their arguments that the searches may touch.
_OCTETS = ir.VectorType(ir.IntType(8), 16)
_EIGHT = ir.VectorType(INT, 8)


def broadcast(builder: Any, number: Any, count: int = 16) -> Any:
    """IR for a vector with `number` in every lane."""
    one = builder.insert_element(ir.VectorType(number.type, count)(None), number, INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(INT, count)(None))


def lane_sums(builder: Any, lanes: Any) -> Any:
    """IR for the running sum of 16 int32."""
    for step in (1, 2, 4, 8):
        lanes = builder.add(lanes, builder.shuffle_vector(INTS(None), lanes, INTS(list(range(16 - step, 32 - step)))))
    return lanes


@intrinsic
def _outside(typing: Any, octets: Any, low: Any, high: Any, n: Any) -> Any:
    """A bit for each of the first `n` of 64 bytes that is not from `low` to `high`, and the number of those bits."""
    result = types.Tuple((types.uint64, types.int64))

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        where, *bounds, count = arguments
        lanes = ir.VectorType(ir.IntType(8), 64)
        word = ir.IntType(64)
        least, most = (broadcast(builder, builder.trunc(bound, lanes.element), 64) for bound in bounds)
        above = builder.sub(builder.load(builder.bitcast(where, lanes.as_pointer()), align=1), least)
        bits = builder.bitcast(builder.icmp_unsigned(">", above, builder.sub(most, least)), word)
        first = builder.lshr(word(-1), builder.sub(word(64), count))
        bits = builder.and_(bits, first)
        return context.make_tuple(builder, result, (bits, builder.ctpop(bits)))

    return result(octets, types.int64, types.int64, types.int64), build


@kernel
def count_outside(octets: Pointer, n: int, low: int, high: int) -> int:
    """How many of `n` bytes are not from `low` to `high`."""
    total = 0
    for start in range(0, n, 64):
        total += _outside(ptr(octets, start), low, high, min(n - start, 64))[1]
    return total


@kernel
def find_outside(octets: Pointer, n: int, low: int, high: int, places: Pointer) -> int:
    """`count_outside`, and their places."""
    total = 0
    for start in range(0, n, 64):
        bits, count = _outside(ptr(octets, start), low, high, min(n - start, 64))
        # Writing four whether or not there are any is cheaper than a branch that cannot be predicted.
        done = 0
        while done == 0 or done < count:
            for i in range(4):
                places[total + done + i] = start + np.int64(trailing_zeros(bits))
                bits &= bits - np.uint64(1)
            done += 4
        total += count
    return total


@intrinsic
def _prefetch_line(typing: Any, where: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), INT(0), INT(2), INT(1)])
        return context.get_dummy_value()

    return types.void(types.int64), build


@kernel
def prefetch(where: int, size: int) -> None:
    """Starts to bring memory into the processor's cache. Any address is safe."""
    for offset in range(0, min(size, 8192), 64):
        _prefetch_line(where + offset)


def _load(builder: Any, where: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(where, kind.as_pointer()), align=1)


def _store(builder: Any, where: Any, line: Any, nontemporal: Any) -> None:
    store = builder.store(line, builder.inttoptr(where, line.type.as_pointer()), align=1)
    if nontemporal != types.none:
        store.align = 64
        store.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))


def _build(result: Any, n_integers: int, body: Callable[..., Any], *others: Any) -> tuple[Any, Callable[..., Any]]:
    """An intrinsic whose `body` takes int64 arguments. After them come `others`, of which only the types matter."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = body(builder, *arguments[:n_integers])
        return context.get_dummy_value() if result is types.void else value

    return result(*[types.int64] * n_integers, *others), build


@intrinsic
def fence(typing: Any) -> Any:
    """Makes non-temporal stores visible to other threads."""
    return _build(types.void, 0, lambda builder: builder.fence("seq_cst"))


@intrinsic
def _copy_line(typing: Any, target: Any, source: Any) -> Any:
    def body(builder: Any, target: Any, source: Any) -> None:
        _store(builder, target, _load(builder, source, INTS), types.boolean)

    return _build(types.void, 2, body)


@kernel
def copy_nontemporal(target: int, source: int, size: int) -> None:
    head = min(-target & 63, size)
    tail = size - (size - head) % 64
    for offset in range(head, tail, 64):
        _copy_line(target + offset, source + offset)
    copy(target, source, head)
    copy(target + tail, source + tail, size - tail)


@intrinsic
def _column_lines(typing: Any, target: Any, gaps: Any, patches: Any, lines: Any, before: Any, nontemporal: Any) -> Any:
    def body(builder: Any, target: Any, gaps: Any, patches: Any, lines: Any, before: Any) -> Any:
        carry = cgutils.alloca_once_value(builder, broadcast(builder, builder.trunc(before, INT)))
        with cgutils.for_range(builder, lines) as loop:
            narrow, wide = (builder.mul(loop.index, lines.type(size)) for size in (16, 64))
            octets = builder.zext(_load(builder, builder.add(gaps, narrow), _OCTETS), INTS)
            whole = builder.add(octets, _load(builder, builder.add(patches, wide), INTS))
            sums = lane_sums(builder, builder.add(whole, INTS([1] * 16)))
            columns = builder.add(sums, builder.load(carry))
            _store(builder, builder.add(target, wide), columns, nontemporal)
            builder.store(builder.shuffle_vector(columns, columns, INTS([15] * 16)), carry)
        return builder.sext(builder.extract_element(builder.load(carry), INT(0)), lines.type)

    return _build(types.int64, 5, body, nontemporal)


@kernel
def write_columns(target: int, gaps: int, patches: int, n: int, nontemporal: bool | None) -> int:
    """Writes `n` int32 columns, and gives the last. The gap before each is a byte of `gaps` plus an int32 patch."""
    head = 0 if nontemporal is None else min(-target >> 2 & 15, n)
    tail = n - (n - head) % 16
    column = -1
    for i in range(head):
        column += 1 + np.int64(at(gaps, np.uint8)[i]) + at(patches, np.int32)[i]
        at(target, np.int32)[i] = column
    column = _column_lines(target + 4 * head, gaps + head, patches + 4 * head, (tail - head) // 16, column, nontemporal)
    for i in range(tail, n):
        column += 1 + np.int64(at(gaps, np.uint8)[i]) + at(patches, np.int32)[i]
        at(target, np.int32)[i] = column
    return column


def _look_up(builder: Any, table: Any, codes: Any) -> Any:
    """IR for eight of sixteen int32, by their codes. Written so that LLVM finds the processor's permutation."""
    places = builder.and_(codes, _EIGHT([7] * 8))
    found = []
    for offset in (0, 32):
        entries = _load(builder, builder.add(table, table.type(offset)), _EIGHT)
        lanes = _EIGHT(None)
        for lane in map(INT, range(8)):
            entry = builder.extract_element(entries, builder.extract_element(places, lane))
            lanes = builder.insert_element(lanes, entry, lane)
        found.append(lanes)
    return builder.select(builder.icmp_signed("<", codes, _EIGHT([8] * 8)), *found)


@intrinsic
def _halves_line(typing: Any, target: Any, octets: Any, shift: Any, table: Any, large: Any, nontemporal: Any) -> Any:
    def body(builder: Any, target: Any, octets: Any, shift: Any, table: Any, large: Any) -> None:
        whole = builder.zext(_load(builder, octets, _OCTETS), INTS)
        codes = builder.and_(builder.lshr(whole, broadcast(builder, builder.trunc(shift, INT))), INTS([15] * 16))
        patch = _load(builder, large, INTS)

        def store(small: Any) -> None:
            line = builder.select(builder.icmp_signed("!=", patch, INTS(None)), patch, small)
            _store(builder, target, line, nontemporal)

        with builder.if_else(builder.icmp_signed("==", table, table.type(0))) as (plain, looked_up):
            with plain:
                store(builder.bitcast(builder.sitofp(codes, ir.VectorType(ir.FloatType(), 16)), INTS))
            with looked_up:
                halves = (builder.shuffle_vector(codes, codes, _EIGHT(list(range(i, i + 8)))) for i in (0, 8))
                low, high = (_look_up(builder, table, half) for half in halves)
                store(builder.shuffle_vector(low, high, INTS(list(range(16)))))

    return _build(types.void, 5, body, nontemporal)


@kernel
def write_halves(
    target: int, octets: int, shift: int, table: int, large: int, n: int, nontemporal: bool | None
) -> None:
    """Writes as float32 the four bits at `shift` in each of `n` bytes, or their entry in `table` if there is one.

    A float32 in `large` that is not 0 takes the place of either.
    """
    head = 0 if nontemporal is None else min(-target >> 2 & 15, n)
    tail = n - (n - head) % 16
    for line in range((tail - head) // 16):
        i = head + 16 * line
        _halves_line(target + 4 * i, octets + i, shift, table, large + 4 * i, nontemporal)
    for start, stop in ((0, head), (tail, n)):
        for i in range(start, stop):
            patch = at(large, np.float32)[i]
            code = np.int64(at(octets, np.uint8)[i]) >> shift & 15
            small = at(table, np.float32)[code] if table else np.float32(code)
            at(target, np.float32)[i] = patch if patch != 0 else small
