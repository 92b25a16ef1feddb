"""Masking, for models that learn to fill in what is hidden."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal

import numpy as np

from cellfeed import _checks as check
from cellfeed._memory import Buffers
from cellfeed._steps import Recipe, Step
from cellfeed._steps.tokens import Tokeniser, TokenRows, fill, token_id
from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import below, draw, uniform
from cellfeed_proto.native import Array, kernel, ptr

_NO_LABEL = -100  # What torch's cross-entropy, and so Hugging Face, passes over.
_CHOICE, _SWAP = 2, 3  # Which of a cell's draws. GeneTokens has 0 and 1.


@dataclass(frozen=True)
class Mask(Step):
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

    stage = 4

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

    def add_to(self, recipe: Recipe) -> None:
        if recipe.tokeniser is None:
            raise Error("Mask works on tokens; put GeneTokens or RankTokens before it")
        if self.on == "values" and not recipe.has_token_values:
            raise Error("RankTokens gives no values to mask; pass on='tokens', or use GeneTokens")
        recipe.masker = partial(Masker, self)
        recipe.masks_values = self.on == "values"
        recipe.is_random = True

    def for_inference(self) -> None:
        return None


class Masker:
    def __init__(self, step: Mask, tokeniser: Tokeniser) -> None:
        self._step = step
        self._gene_tokens = tokeniser.token_ids.distinct
        self._part = "values" if step.on == "values" else "gene_ids"
        self._filler = step.value if step.on == "values" else token_id("Mask(token=)", step.token, tokeniser.vocab)
        if step.on == "tokens" and self._filler in self._gene_tokens:
            raise Error(f"Mask's token has the id {self._filler}, and so has a gene; give it an id of its own")

    def mask(self, tokens: dict[str, Array], rows: TokenRows, keys: Array, buffers: Buffers) -> Array:
        """In place. Gives the labels."""
        step = self._step
        hidden = tokens[self._part]
        labels = buffers.empty(hidden.shape, hidden.dtype)
        swapped = step.rate * (1 - step.unchanged)
        bounds = (step.rate * (1 - step.unchanged - step.random), swapped, step.rate)
        spans = (rows.starts, rows.lengths, rows.leading, rows.trailing)
        filler = hidden.dtype.type(self._filler)
        _mask(*spans, keys, *bounds, filler, self._gene_tokens, hidden, labels)
        return labels


@kernel
def _mask(
    starts: Array, lengths: Array, leading: int, trailing: int, keys: Array,
    filled: float, swapped: float, chosen: float, filler: float, gene_tokens: Array, data: Array, all_labels: Array,
) -> None:  # fmt: skip
    """A gene's one uniform draw decides its fate, by which of `filled` <= `swapped` <= `chosen` it is below."""
    for row in range(len(keys)):
        first = starts[row] + leading
        count = lengths[row] - leading - trailing
        key = draw(keys[row], _CHOICE)
        items = ptr(data, first)
        labels = ptr(all_labels, first)
        fill(ptr(all_labels, 0), starts[row], first, _NO_LABEL)
        for i in range(count):
            item = items[i]
            fate = uniform(key, i)
            labels[i] = item if fate < chosen else np.int8(_NO_LABEL)
            items[i] = filler if fate < filled else item
        fill(ptr(all_labels, 0), first + count, starts[row + 1], _NO_LABEL)
        if filled < swapped:
            for i in range(count):
                if filled <= uniform(key, i) < swapped:
                    items[i] = gene_tokens[below(draw(keys[row], _SWAP), i, len(gene_tokens))]
