"""The steps that scale values."""

from dataclasses import dataclass

from cellfeed import _checks as check
from cellfeed_proto.errors import Error


@dataclass(frozen=True)
class Normalize:
    """Scales each cell so that all of its source's genes sum to `target_sum`, whatever `genes=` keeps.

    A cell whose total is zero or negative comes out empty. A NaN makes all of its cell's values NaN.
    """

    target_sum: float = 1e4

    def __post_init__(self) -> None:
        check.settle(self, target_sum=check.number("target_sum", self.target_sum, 0))
        if not self.target_sum:
            raise Error("target_sum=0 would empty every cell; give a positive number")


@dataclass(frozen=True)
class Log1p:
    """The natural log of one plus each value. As in NumPy, -1 gives -inf and anything lower gives NaN."""
