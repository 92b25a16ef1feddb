"""DNA as one-hot arrays."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from cellfeed import _checks as check
from cellfeed._batch.buffers import Buffers
from cellfeed_proto.keyed import below
from cellfeed_proto.native import Array, at, kernel

_BASES = np.zeros((256, 4), np.float32)
_BASES[list(b"ACGTacgt"), [0, 1, 2, 3] * 2] = 1


@dataclass(frozen=True)
class OneHot:
    """Adds `one_hot`, float32 [cells, length, 4] in the order A, C, G, T. Other letters and padding are zeros.

    A sequence is padded or cropped at a random offset, or with `offset="center"` evenly, the odd place on the right.
    """

    column: str
    length: int = 249
    _: KW_ONLY
    offset: Literal["random", "center"] = "random"

    def __post_init__(self) -> None:
        check.text("column", self.column)
        check.choice("offset", self.offset, ("random", "center"))
        check.settle(self, length=check.whole("length", self.length, 1, 1 << 24))

    def _encode(self, addresses: Array, sizes: Array, keys: Array, buffers: Buffers) -> Array:
        out = buffers.empty((len(sizes), self.length, 4), np.float32)
        _one_hot(addresses, sizes, keys, self.offset == "random", _BASES, out)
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
