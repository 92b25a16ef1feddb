"""DNA as one-hot arrays."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from cellfeed import _checks as check
from cellfeed._memory import Buffers
from cellfeed._steps import Recipe, Step
from cellfeed_proto.keyed import below
from cellfeed_proto.native import Array, at, kernel

_BASES = np.zeros((256, 4), np.float32)
_BASES[list(b"ACGTacgt"), [0, 1, 2, 3] * 2] = 1


@dataclass(frozen=True)
class OneHot(Step):
    """Adds `one_hot`, float32 [cells, length, 4] in the order A, C, G, T. Other letters and padding are zeros.

    A sequence is padded or cropped at a random offset, or with `offset="center"` evenly, the odd place on the right.
    `per_cell` keys the random choices of every step on the cell alone, for evaluation.
    """

    column: str
    length: int = 249
    _: KW_ONLY
    offset: Literal["random", "center"] = "random"
    per_cell: bool = False

    stage = 3
    needs_matrix = False

    def __post_init__(self) -> None:
        check.text("column", self.column)
        check.choice("offset", self.offset, ("random", "center"))
        check.settle(self, length=check.whole("length", self.length, 1, 1 << 24))
        check.settle(self, per_cell=check.flag("per_cell", self.per_cell))

    def add_to(self, recipe: Recipe) -> None:
        name = f"text/{self.column}"
        recipe.fields.append(name)
        recipe.from_text[name] = partial(_encode, self)
        recipe.is_random = True
        recipe.per_cell = self.per_cell

    def for_inference(self) -> "OneHot":
        return replace(self, per_cell=True)


def _encode(step: OneHot, addresses: Array, sizes: Array, keys: Array, buffers: Buffers) -> dict[str, Array]:
    out = buffers.empty((len(sizes), step.length, 4), np.float32)
    _one_hot(addresses, sizes, keys, step.offset == "random", _BASES, out)
    return {"one_hot": out}


@kernel
def _one_hot(addresses: Array, sizes: Array, keys: Array, random: bool, bases: Array, out: Array) -> None:
    length = out.shape[1]
    for row in range(len(sizes)):
        slack = abs(sizes[row] - length)
        shift = below(keys[row], 0, slack + 1) if random else slack // 2
        letters = at(addresses[row], np.uint8)
        first = shift if sizes[row] > length else -shift
        for i in range(length):
            letter = letters[first + i] if 0 <= first + i < sizes[row] else np.uint8(0)
            for base in range(4):
                out[row, i, base] = bases[letter, base]
