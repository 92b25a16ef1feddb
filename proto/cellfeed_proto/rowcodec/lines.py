"""Writes that go around the processor's caches. End a series of them with `fence`.

A batch is larger than the caches, so an ordinary write first reads the memory that it overwrites, at three times the
cost. Only whole, aligned lines of 64 bytes can skip that; the ends of each run are written in the ordinary way.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cellfeed_proto.native import at, copy, kernel
from cellfeed_proto.rowcodec.lanes import INT, INTS, lane_sums, spread

_OCTETS = ir.VectorType(ir.IntType(8), 16)
_EIGHT = ir.VectorType(INT, 8)


def _load(builder: Any, where: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(where, kind.as_pointer()), align=1)


def _store(builder: Any, where: Any, line: Any) -> None:
    store = builder.store(line, builder.inttoptr(where, line.type.as_pointer()), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))


def _build(result: Any, n_arguments: int, body: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """An intrinsic of int64 arguments."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = body(builder, *arguments)
        return context.get_dummy_value() if result is types.void else value

    return result(*[types.int64] * n_arguments), build


@intrinsic
def fence(typing: Any) -> Any:
    """Makes the writes visible to other threads."""
    return _build(types.void, 0, lambda builder: builder.fence("seq_cst"))


@intrinsic
def _copy_line(typing: Any, target: Any, source: Any) -> Any:
    return _build(types.void, 2, lambda builder, to, start: _store(builder, to, _load(builder, start, INTS)))


@kernel
def stream_copy(target: int, source: int, size: int) -> None:
    head = min(-target & 63, size)
    tail = size - (size - head) % 64
    for offset in range(head, tail, 64):
        _copy_line(target + offset, source + offset)
    copy(target, source, head)
    copy(target + tail, source + tail, size - tail)


@intrinsic
def _column_lines(typing: Any, target: Any, gaps: Any, steps: Any, lines: Any, before: Any) -> Any:
    def body(builder: Any, target: Any, gaps: Any, steps: Any, lines: Any, before: Any) -> Any:
        carry = cgutils.alloca_once_value(builder, spread(builder, builder.trunc(before, INT)))
        with cgutils.for_range(builder, lines) as loop:
            narrow, wide = (builder.mul(loop.index, lines.type(size)) for size in (16, 64))
            octets = builder.zext(_load(builder, builder.add(gaps, narrow), _OCTETS), INTS)
            sums = lane_sums(builder, builder.add(octets, _load(builder, builder.add(steps, wide), INTS)))
            columns = builder.add(sums, builder.load(carry))
            _store(builder, builder.add(target, wide), columns)
            builder.store(builder.shuffle_vector(columns, columns, INTS([15] * 16)), carry)
        return builder.sext(builder.extract_element(builder.load(carry), INT(0)), lines.type)

    return _build(types.int64, 5, body)


@kernel
def stream_columns(target: int, gaps: int, steps: int, n: int) -> int:
    """Writes as int32 the running sum, from -1, of `n` bytes and int32 steps. Gives the last."""
    head = min(-target >> 2 & 15, n)
    tail, column = n - (n - head) % 16, -1
    for i in range(head):
        column += np.int64(at(gaps, np.uint8)[i]) + at(steps, np.int32)[i]
        at(target, np.int32)[i] = column
    column = _column_lines(target + 4 * head, gaps + head, steps + 4 * head, (tail - head) // 16, column)
    for i in range(tail, n):
        column += np.int64(at(gaps, np.uint8)[i]) + at(steps, np.int32)[i]
        at(target, np.int32)[i] = column
    return column


def _look_up(builder: Any, table: Any, codes: Any) -> Any:
    """IR for eight of sixteen int32, by their codes. Written so that LLVM finds the processor's permutation."""
    places, found = builder.and_(codes, _EIGHT([7] * 8)), []
    for offset in (0, 32):
        entries, lanes = _load(builder, builder.add(table, table.type(offset)), _EIGHT), _EIGHT(None)
        for lane in map(INT, range(8)):
            entry = builder.extract_element(entries, builder.extract_element(places, lane))
            lanes = builder.insert_element(lanes, entry, lane)
        found.append(lanes)
    return builder.select(builder.icmp_signed("<", codes, _EIGHT([8] * 8)), *found)


@intrinsic
def _halves_line(typing: Any, target: Any, octets: Any, shift: Any, table: Any, large: Any) -> Any:
    def body(builder: Any, target: Any, octets: Any, shift: Any, table: Any, large: Any) -> None:
        whole = builder.zext(_load(builder, octets, _OCTETS), INTS)
        codes = builder.and_(builder.lshr(whole, spread(builder, builder.trunc(shift, INT))), INTS([15] * 16))
        patch = _load(builder, large, INTS)

        def store(small: Any) -> None:
            _store(builder, target, builder.select(builder.icmp_signed("!=", patch, INTS(None)), patch, small))

        with builder.if_else(builder.icmp_signed("==", table, table.type(0))) as (plain, looked_up):
            with plain:
                store(builder.bitcast(builder.sitofp(codes, ir.VectorType(ir.FloatType(), 16)), INTS))
            with looked_up:
                halves = (builder.shuffle_vector(codes, codes, _EIGHT(list(range(i, i + 8)))) for i in (0, 8))
                low, high = (_look_up(builder, table, half) for half in halves)
                store(builder.shuffle_vector(low, high, INTS(list(range(16)))))

    return _build(types.void, 5, body)


@kernel
def stream_halves(target: int, octets: int, shift: int, table: int, large: int, n: int) -> None:
    """Writes as float32 the four bits at `shift` in each of `n` bytes, or their entry in `table` if there is one.

    A float32 in `large` that is not 0 takes the place of either.
    """
    head = min(-target >> 2 & 15, n)
    tail = n - (n - head) % 16
    for line in range((tail - head) // 16):
        i = head + 16 * line
        _halves_line(target + 4 * i, octets + i, shift, table, large + 4 * i)
    for start, stop in ((0, head), (tail, n)):
        for i in range(start, stop):
            patch, code = at(large, np.float32)[i], np.int64(at(octets, np.uint8)[i]) >> shift & 15
            small = at(table, np.float32)[code] if table else np.float32(code)
            at(target, np.float32)[i] = patch if patch != 0 else small
