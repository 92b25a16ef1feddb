"""Vector and cache instructions that the compiler does not find by itself. LLVM fits them to each processor."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cellfeed_proto.native import Pointer, kernel, ptr, trailing_zeros

INT = ir.IntType(32)
INTS = ir.VectorType(INT, 16)
FIND_SLACK = 64  # Entries past the end of their arguments that the searches may touch.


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
        lanes, word = ir.VectorType(ir.IntType(8), 64), ir.IntType(64)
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
