"""DNA as one-hot arrays."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from cellfeed import _checks as check
from cellfeed._options import ADDED


@dataclass(frozen=True)
class OneHot:
    """Adds `one_hot`, float32 [cells, length, 4] in the order A, C, G, T. Other letters and padding are zeros.

    A sequence is padded or cropped at a random offset, or with `offset="center"` evenly, the odd place on the right.
    `per_cell` keys the random choices of every step on the cell alone, for evaluation.
    """

    column: str
    length: int = 249
    _: KW_ONLY
    offset: Literal["random", "center"] = "random"
    per_cell: bool = field(default=False, metadata=ADDED)

    def __post_init__(self) -> None:
        check.text("column", self.column)
        check.choice("offset", self.offset, ("random", "center"))
        check.settle(self, length=check.whole("length", self.length, 1, 1 << 24))
        check.settle(self, per_cell=check.flag("per_cell", self.per_cell))
