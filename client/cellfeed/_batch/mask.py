"""Carries out Mask."""

import numpy as np

from cellfeed._batch.buffers import Buffers
from cellfeed._batch.padding import TokenRows
from cellfeed._batch.tokens import TokenIds, fill
from cellfeed._options import token_id
from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed._preprocess.mask import Mask
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import below, draw, uniform
from cellfeed_proto.native import Array, kernel, ptr

_NO_LABEL = -100  # What torch's cross-entropy, and so Hugging Face, passes over.
_CHOICE, _SWAP = 2, 3  # Which of a cell's draws. GeneTokens has 0 and 1.


class Masker:
    def __init__(self, step: Mask, encoder: GeneTokens | RankTokens, token_ids: TokenIds) -> None:
        assert isinstance(encoder.vocab, dict)
        self._step, self._gene_tokens = step, token_ids.distinct
        self._part = "values" if step.on == "values" else "gene_ids"
        self._filler = step.value if step.on == "values" else token_id("Mask(token=)", step.token, encoder.vocab)
        if step.on == "tokens" and self._filler in self._gene_tokens:
            raise Error(f"Mask's token has the id {self._filler}, and so has a gene; give it an id of its own")

    def mask(self, tokens: dict[str, Array], rows: TokenRows, keys: Array, buffers: Buffers) -> None:
        """In place."""
        step, hidden = self._step, tokens[self._part]
        tokens["labels"] = labels = buffers.empty(hidden.shape, hidden.dtype)
        swapped = step.rate * (1 - step.unchanged)
        bounds = (step.rate * (1 - step.unchanged - step.random), swapped, step.rate)
        spans = (rows.starts, rows.lengths, rows.leading, rows.trailing)
        filler = hidden.dtype.type(self._filler)
        _mask(*spans, keys, *bounds, filler, self._gene_tokens, hidden.reshape(-1), labels.reshape(-1))


@kernel
def _mask(
    starts: Array, lengths: Array, leading: int, trailing: int, keys: Array,
    filled: float, swapped: float, chosen: float, filler: float, gene_tokens: Array, data: Array, all_labels: Array,
) -> None:  # fmt: skip
    """A gene's one uniform draw decides its fate, by which of `filled` <= `swapped` <= `chosen` it is below."""
    for row in range(len(keys)):
        first, count, key = starts[row] + leading, lengths[row] - leading - trailing, draw(keys[row], _CHOICE)
        items, labels = ptr(data, first), ptr(all_labels, first)
        fill(ptr(all_labels, 0), starts[row], first, _NO_LABEL)
        for i in range(count):
            item, fate = items[i], uniform(key, i)
            labels[i] = item if fate < chosen else np.int8(_NO_LABEL)
            items[i] = filler if fate < filled else item
        fill(ptr(all_labels, 0), first + count, starts[row + 1], _NO_LABEL)
        if filled < swapped:
            for i in range(count):
                if filled <= uniform(key, i) < swapped:
                    items[i] = gene_tokens[below(draw(keys[row], _SWAP), i, len(gene_tokens))]
