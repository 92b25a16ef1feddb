"""Carries out OneHot."""

import numpy as np

from cellfeed._batch.buffers import Buffers
from cellfeed._preprocess.one_hot import OneHot
from cellfeed_proto.keyed import below
from cellfeed_proto.native import Array, at, kernel

_BASES = np.zeros((256, 4), np.float32)
_BASES[list(b"ACGTacgt"), [0, 1, 2, 3] * 2] = 1


def encode_one_hot(step: OneHot, addresses: Array, sizes: Array, keys: Array, buffers: Buffers) -> Array:
    out = buffers.empty((len(sizes), step.length, 4), np.float32)
    _one_hot(addresses, sizes, keys, step.offset == "random", _BASES, out)
    return out


@kernel
def _one_hot(addresses: Array, sizes: Array, keys: Array, random: bool, bases: Array, out: Array) -> None:
    length = out.shape[1]
    for row in range(len(sizes)):
        slack = abs(sizes[row] - length)
        shift = below(keys[row], 0, slack + 1) if random else slack // 2
        letters, first = at(addresses[row], np.uint8), shift if sizes[row] > length else -shift
        for i in range(length):
            letter = letters[first + i] if 0 <= first + i < sizes[row] else np.uint8(0)
            for base in range(4):
                out[row, i, base] = bases[letter, base]
