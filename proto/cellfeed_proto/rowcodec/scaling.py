"""Scaling one row's values, with or without a log. Products are in float64 whatever the values' type."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array, Pointer, as_element, kernel

LOOKED_UP = 16  # Counts below this are nearly all of them, and are looked up.


class Scaling(NamedTuple):
    factors: Array  # One for each row, never negative. Empty for no scaling.
    log: bool


class RowScaling(NamedTuple):
    """One row's part. It holds no array, whose atomic reference count would stall non-temporal stores."""

    applies: bool
    factor: float
    log: bool


UNSCALED = Scaling(np.empty(0), False)


@kernel
def scaled(value: Any, factor: float, log: bool) -> Any:
    return np.log1p(value * factor) if log else value * factor


@kernel
def fill_table(table: Pointer, factor: float, log: bool) -> None:
    for count in range(1, LOOKED_UP):
        table[count] = scaled(count, factor, log)


@kernel
def scale_row(values: Pointer, n: int, factor: float, log: bool, table: Pointer) -> bool:
    """True if any value became zero. `table` is room for LOOKED_UP values."""
    if log and n >= 2 * LOOKED_UP:
        fill_table(table, factor, log)
        for i in range(n):
            count = np.int32(values[i]) if 1 <= values[i] < LOOKED_UP else np.int32(1)
            values[i] = table[count] if count == values[i] else scaled(values[i], factor, log)
    else:
        for i in range(n):
            values[i] = scaled(values[i], factor, log)
    zeros = False
    for i in range(n):
        zeros |= values[i] == as_element(0, values)
    return zeros
