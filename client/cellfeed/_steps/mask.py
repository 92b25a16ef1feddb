"""Masking, for models that learn to fill in what is hidden."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from cellfeed import _checks as check
from cellfeed_proto.errors import Error


@dataclass(frozen=True)
class Mask:
    """After a tokeniser: chooses each gene with probability `rate`, and hides its token or its value.

    Adds `labels`: the original where a gene was chosen, and -100 elsewhere. A token becomes `token`, a name in the
    vocab or an id, and a value becomes `value`. Of the chosen, the share `random` get a random gene's token instead and
    the share `unchanged` stay as they are; BERT has 0.1 for both. Special tokens and padding are never chosen.
    """

    rate: float = 0.15
    _: KW_ONLY
    on: Literal["tokens", "values"] = "tokens"
    token: str | int = "<mask>"
    value: float = -1.0
    random: float = 0.0
    unchanged: float = 0.0

    def __post_init__(self) -> None:
        check.choice("on", self.on, ("tokens", "values"))
        check.settle(
            self,
            rate=check.share("rate", self.rate),
            token=self.token if isinstance(self.token, str) else check.whole("token", self.token, -(2**63)),
            value=check.number("value", self.value),
            random=check.share("random", self.random),
            unchanged=check.share("unchanged", self.unchanged),
        )
        if self.random + self.unchanged > 1:
            raise Error("random and unchanged are shares of the chosen genes; give two that sum to 1 at most")
        if self.random and self.on == "values":
            raise Error("random= swaps in other genes' tokens; leave it out, or pass on='tokens'")
