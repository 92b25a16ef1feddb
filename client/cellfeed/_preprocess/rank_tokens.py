"""Geneformer's rank-value encoding."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from cellfeed import _checks as check
from cellfeed._options import vocabulary
from cellfeed._preprocess.tokens import RowSorter, Slots, refuse_negative, special
from cellfeed._stream.buffers import Buffers
from cellfeed._stream.sparse import Csr
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.native import Array, kernel, ptr


@dataclass(frozen=True)
class RankTokens:
    """Replaces X with `gene_ids` and `mask`: each cell's genes by falling count over median, ties to the lower id.

    Version 1 keeps 2,048 tokens. Version 2 keeps 4,096, counting `<cls>` and `<eos>`, and is the default if `vocab` has
    both; it also looks genes up in upper case. Genes that `aliases` gives one name are summed.
    """

    vocab: Mapping[str, int] | Sequence[str] = field(repr=False)
    medians: Mapping[str, float] = field(repr=False)
    _: KW_ONLY
    version: Literal[1, 2] | None = None
    max_length: int | None = None
    unknown: Literal["error", "drop"] = "drop"
    aliases: Mapping[str, str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        vocab = vocabulary(self.vocab)
        if not hasattr(self.medians, "items") or not (self.aliases is None or hasattr(self.aliases, "items")):
            raise Error(f"medians and aliases are mappings from a gene's name, and medians is {short(self.medians)}")
        check.choice("unknown", self.unknown, ("error", "drop"))
        usual = 2 if "<cls>" in vocab and "<eos>" in vocab else 1
        version = usual if self.version is None else check.whole("version", self.version, 1, 2)
        for token in ("<cls>", "<eos>") if version == 2 else ():
            special("version 2", token, vocab)
        length = (
            2048 * version if self.max_length is None else check.whole("max_length", self.max_length, 2 * version - 1)
        )
        medians = {gene: float(median) for gene, median in self.medians.items() if math.isfinite(median)}
        aliases = None if self.aliases is None else dict(self.aliases.items())
        check.settle(self, vocab=vocab, medians=medians, version=version, max_length=length, aliases=aliases)

    def _bind(self, genes: Sequence[str]) -> tuple[Slots, Callable[[Csr, Array, Buffers], dict[str, Array]]]:
        vocab, aliases = self.vocab, self.aliases or {}
        assert isinstance(vocab, dict)
        spelled = [g.upper() if self.version == 2 and g not in vocab and g not in aliases else g for g in genes]
        names = [aliases.get(gene, gene) for gene in spelled]
        slots = Slots(genes, [vocab.get(name) for name in names], self.unknown)
        if lacking := [name for name in names if name in vocab and self.medians.get(name, 0) <= 0]:
            raise Error(
                f"medians has no positive value for {some(lacking)}; add them, or take those genes out of the vocab"
            )
        tokens, ranks = np.unique(slots.ids, return_inverse=True)
        medians = np.array([self.medians[name] if name in vocab else 1.0 for name in names])
        ends = np.array([vocab["<cls>"], vocab["<eos>"]] if self.version == 2 else [], np.int64)
        return slots, partial(self._tokenise, tokens, ranks.astype(np.uint64), medians, ends, vocab.get("<pad>", 0))

    def _tokenise(
        self,
        tokens: Array,
        ranks: Array,
        medians: Array,
        ends: Array,
        pad: int,
        matrix: Csr,
        keys: Array,
        buffers: Buffers,
    ) -> dict[str, Array]:
        assert self.max_length is not None
        refuse_negative(matrix.values, "RankTokens")
        lengths, low_bits = np.diff(matrix.indptr), np.uint64((1 << len(tokens).bit_length()) - 1)
        sorter = RowSorter(lengths, np.uint64, buffers)
        _sort_keys(*matrix, medians, ranks, low_bits, sorter.starts, sorter.widths, sorter.flat)
        sorter.sort()
        shape = (len(lengths), min(int(lengths.max(initial=0)) + len(ends), self.max_length))
        out = {"gene_ids": buffers.empty(shape, np.int64), "mask": buffers.empty(shape, np.bool_)}
        _emit(lengths, sorter.starts, sorter.flat, low_bits, tokens, ends, pad, *out.values())
        return out


@kernel
def _sort_keys(
    indptr: Array, columns: Array, data: Array, medians: Array, ranks: Array, low_bits: np.uint64,
    starts: Array, widths: Array, flat: Array,
) -> None:  # fmt: skip
    """A positive float's bits sort as it does. The token's rank takes the lowest of them, and so breaks ties."""
    median, rank = ptr(medians, 0), ptr(ranks, 0)
    for row in range(len(starts)):
        n, keys = indptr[row + 1] - indptr[row], ptr(flat, starts[row])
        genes, values = ptr(columns, indptr[row]), ptr(data, indptr[row])
        for i in range(n):
            score = np.float64(values[i] / median[genes[i]])
            keys[i] = (~score.view(np.uint64) & ~low_bits) | rank[genes[i]]
        for i in range(n, widths[row]):
            keys[i] = ~np.uint64(0)


@kernel
def _emit(
    lengths: Array,
    starts: Array,
    flat: Array,
    low_bits: np.uint64,
    tokens: Array,
    ends: Array,
    pad: int,
    out: Array,
    mask: Array,
) -> None:
    width, lead, token = out.shape[1], len(ends) // 2, ptr(tokens, 0)
    for row in range(len(lengths)):
        count, keys, ids = min(lengths[row], width - 2 * lead), ptr(flat, starts[row]), ptr(out, row * width + lead)
        for i in range(count):
            ids[i] = token[np.int64(keys[i] & low_bits)]
        for i in range(count, width - lead):
            ids[i] = pad
        if lead:
            out[row, 0], ids[count] = ends[0], ends[1]
        for i in range(width):
            mask[row, i] = i < count + 2 * lead
