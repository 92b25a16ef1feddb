"""Bins for the values of a gene, in ascending order, from which a median is read.

A bin is a value's sign, its octave and its first seven binary places. So its edge nearest to zero is within 0.8% of
each of its values, and equals any whole number up to 256. Magnitudes beyond 2**-24 and 2**40 fall in the outer bins.
"""

import numpy as np

from cellfeed_proto.native import Array, kernel

BINS_AN_OCTAVE = 128
OCTAVES = 128  # Half of them are negative.
_POSITIVE = OCTAVES // 2 * BINS_AN_OCTAVE  # The first such bin.
_SMALLEST = (127 - 24) * BINS_AN_OCTAVE  # The upper half of that float32.


@kernel
def bin_of(value: float) -> int:
    upper_half = int(np.float32(abs(value)).view(np.int32) >> 16)
    size = min(max(upper_half - _SMALLEST, 0), _POSITIVE - 1)
    return _POSITIVE + size if value > 0 else _POSITIVE - 1 - size


def value_of(bins: Array) -> Array:
    sizes = np.where(bins >= _POSITIVE, bins - _POSITIVE, _POSITIVE - 1 - bins)
    return ((sizes + _SMALLEST) << 16).astype(np.int32).view(np.float32) * np.where(bins >= _POSITIVE, 1.0, -1.0)
