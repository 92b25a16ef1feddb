"""DNA as one-hot arrays."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from cellfeed import _checks as check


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
