"""Cells as lists of genes and values, as scGPT takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from cellfeed import _checks as check
from cellfeed._options import ADDED, Padding, token_id, vocabulary
from cellfeed_proto.errors import Error


@dataclass(frozen=True)
class GeneTokens:
    """Replaces X with `gene_ids`, `values` and `mask`, padded on the right as `padding` says.

    A cell's non-zero genes come in column order. `max_length` counts the class token `cls`; a longer cell keeps its
    highest values (ties to the earlier column, NaN last), or a random subset in random order. `bins` replaces values by
    scGPT's quantile bins, taken before any cut. `cls` and `pad` are names in `vocab`, or ids.

    `padding="packed"` gives flat tokens, with `cu_seqlens` and `position_ids` for `mask`. `per_cell` keys the random
    choices of every step on the cell alone, for evaluation.
    """

    vocab: Mapping[str, int] | Sequence[str] = field(repr=False)
    _: KW_ONLY
    max_length: int | None = None
    keep: Literal["top", "random"] = "top"
    unknown: Literal["error", "drop"] = "error"
    bins: int | None = None
    cls: str | int | None = None
    pad: str | int | None = None
    pad_value: float = 0.0
    padding: Padding = field(default="longest", metadata=ADDED)
    per_cell: bool = field(default=False, metadata=ADDED)

    def __post_init__(self) -> None:
        vocab = vocabulary(self.vocab)
        check.choice("keep", self.keep, ("top", "random"))
        check.choice("unknown", self.unknown, ("error", "drop"))
        if check.choice("padding", self.padding, get_args(Padding)) == "max_length" and self.max_length is None:
            raise Error("padding='max_length' needs a length to pad to; pass max_length=")
        cls = None if self.cls is None else token_id("cls", self.cls, vocab)
        check.settle(
            self,
            vocab=vocab,
            max_length=None
            if self.max_length is None
            else check.whole("max_length", self.max_length, 1 + (cls is not None)),
            bins=None if self.bins is None else check.whole("bins", self.bins, 3, 1 << 16),
            cls=cls,
            pad=vocab.get("<pad>", 0) if self.pad is None else token_id("pad", self.pad, vocab),
            pad_value=check.number("pad_value", self.pad_value),
            per_cell=check.flag("per_cell", self.per_cell),
        )
