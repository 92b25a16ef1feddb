"""Binomial thinning: the same cells, as if sequenced less deeply."""

from dataclasses import dataclass

from cellfeed import _checks as check
from cellfeed_proto.errors import Error


@dataclass(frozen=True)
class Thin:
    """Keeps each count with probability `fraction`, or with that which leaves a cell `total` counts on average.

    The total is over all of the source's genes, whatever `genes=` keeps. A cell with no more than that stays whole.
    """

    fraction: float | None = None
    total: float | None = None

    def __post_init__(self) -> None:
        if (self.fraction is None) == (self.total is None):
            raise Error("Thin takes either fraction= or total=; give one of them")
        check.settle(
            self,
            fraction=None if self.fraction is None else check.share("fraction", self.fraction),
            total=None if self.total is None else check.number("total", self.total, 0),
        )
        if not (self.fraction or self.total):
            raise Error("thinning to 0 would empty every cell; give a positive number")
