"""Geneformer's rank-value encoding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr, write_row
from cellfeed._memory import Buffers, Cut
from cellfeed._options import vocabulary
from cellfeed._steps import Recipe, Step
from cellfeed._steps.sorting import RADIX_COUNTERS, UNSORTED_BITS, radix_sort, shell_sort
from cellfeed._steps.tokens import Padding, TokenIds, Tokeniser, TokenRows, fill, refuse_negative, token_id
from cellfeed_proto import limits
from cellfeed_proto.ensembl import respelled_list
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import MATRIX, Finding, is_enough
from cellfeed_proto.native import Array, Pointer, keep_alive, kernel, ptr
from cellfeed_proto.rowcodec.lanes import FIND_SLACK, fence, find_outside
from cellfeed_proto.scales import LINEAR


@dataclass(frozen=True)
class RankTokens(Step):
    """Replaces X with `gene_ids` and `mask`: each cell's genes by falling count over median, ties to the lower id.

    Version 1 keeps 2,048 tokens. Version 2 keeps 4,096, counting `<cls>` and `<eos>`, and is the default if `vocab` has
    both; it also looks genes up in upper case. Genes that `aliases` gives one name are summed. `padding` is as in
    GeneTokens.
    """

    vocab: Mapping[str, int] | Sequence[str] = field(repr=False)
    medians: Mapping[str, float] = field(repr=False)
    _: KW_ONLY
    version: Literal[1, 2] | None = None
    max_length: int | None = None
    unknown: Literal["error", "drop"] = "drop"
    aliases: Mapping[str, str] | None = field(default=None, repr=False)
    padding: Padding = "longest"

    stage = 3
    fit_scales = LINEAR

    def __post_init__(self) -> None:
        vocab = vocabulary(self.vocab)
        if not hasattr(self.medians, "items") or not (self.aliases is None or hasattr(self.aliases, "items")):
            raise Error(f"medians and aliases are mappings from a gene's name, and medians is {short(self.medians)}")
        check.choice("unknown", self.unknown, ("error", "drop"))
        check.choice("padding", self.padding, get_args(Padding))
        usual = 2 if "<cls>" in vocab and "<eos>" in vocab else 1
        version = usual if self.version is None else check.whole("version", self.version, 1, 2)
        for token in ("<cls>", "<eos>") if version == 2 else ():
            token_id("version 2", token, vocab)
        given = 2048 * version if self.max_length is None else self.max_length
        length = check.whole("max_length", given, 2 * version - 1, limits.TOKENS)
        medians = {gene: float(median) for gene, median in self.medians.items() if math.isfinite(median)}
        aliases = None if self.aliases is None else dict(self.aliases.items())
        check.settle(self, vocab=vocab, medians=medians, version=version, max_length=length, aliases=aliases)

    def add_to(self, recipe: Recipe) -> None:
        recipe.tokeniser = partial(RankTokeniser, self)


class _RankedGenes(NamedTuple):
    """Each gene's median and token, and that token's place in `tokens`, which ascend."""

    pairs: Array  # The bits of the median, then the token: one read from memory fetches both.
    ranks: Array
    tokens: Array
    rank_bits: np.uint64


class RankTokeniser(Tokeniser):
    def __init__(self, step: RankTokens, genes: Sequence[str]) -> None:
        vocab = step.vocab
        aliases = step.aliases or {}
        assert isinstance(vocab, dict)
        assert step.max_length is not None
        spelled = respelled_list(genes, [*vocab, *aliases])
        spelled = [g.upper() if step.version == 2 and g not in vocab and g not in aliases else g for g in spelled]
        names = [aliases.get(gene, gene) for gene in spelled]
        super().__init__(vocab, TokenIds(genes, [vocab.get(name) for name in names], len(vocab), step.unknown))
        if lacking := [name for name in names if name in vocab and step.medians.get(name, 0) <= 0]:
            raise Error(
                f"medians has no positive value for {some(lacking)}; add them, or take those genes out of the vocab"
            )
        tokens, ranks = np.unique(self.token_ids.ids, return_inverse=True)
        medians = np.array([step.medians[name] if name in vocab else 1.0 for name in names])
        rank_bits = np.uint64((1 << len(tokens).bit_length()) - 1)
        pairs = np.column_stack((medians.astype(np.float64).view(np.int64), self.token_ids.ids))
        self._known = _RankedGenes(pairs, ranks.astype(np.uint64), tokens, rank_bits)
        self._ends = np.array([vocab["<cls>"], vocab["<eos>"]] if step.version == 2 else [], np.int64)
        self._pad = vocab.get("<pad>", 0)
        self._step = step

    def findings(self, genes_are_chosen: bool) -> list[Finding]:
        """A rank means something only among all of a cell's genes."""
        found = super().findings(genes_are_chosen)
        known = len(self.token_ids.distinct)
        listed = len(self._step.medians)
        if found or genes_are_chosen or is_enough(known, listed):
            return found
        cause = f"the data has only {known:,} of the vocab's {listed:,} genes, so its ranks would not compare"
        remedy = "use a layer that has all genes, such as 'raw', or list these in genes="
        return [Finding("unmeasured_genes", cause, remedy, MATRIX)]

    def tokenise(self, matrix: Csr, cells: Cut, keys: Array, buffers: Buffers) -> tuple[dict[str, Array], TokenRows]:
        known = self._known
        ends = self._ends
        refuse_negative(matrix.values, "RankTokens")
        lengths = np.diff(matrix.indptr)
        lead = len(ends) // 2
        rows = TokenRows.of(lengths, cells, lead, lead, self._step.max_length, self._step.padding)
        place_bits = max(int(lengths.max(initial=0)).bit_length(), UNSORTED_BITS)
        out = buffers.empty(rows.shape, np.int64)
        _rank(*matrix, known, place_bits, ends, self._pad, rows.starts, rows.width, out)
        return {"gene_ids": out}, rows


@kernel
def _rough_keys(scores: Pointer, n: int, place_bits: int, keys: Pointer) -> None:
    """Keys of 32 bits, each a rounded score and then a place in the row. The highest score gets the lowest key."""
    low = np.uint32(0xFFFFFFFF)
    high = np.uint32(0)
    shift = 0
    for i in range(n):
        keys[i] = np.float64(scores[i]).view(np.uint64) >> np.uint64(32)  # A positive float's bits sort as it does.
    for i in range(n):
        low = min(low, keys[i])
        high = max(high, keys[i])
    while n and (np.int64(high) - np.int64(low)) >> shift >> 32 - place_bits:
        shift += 1
    down = np.uint32(shift & 31)
    up = np.uint32(place_bits & 31)
    for i in range(n):
        keys[i] = np.uint32(np.uint32(high - keys[i]) >> down) << up | np.uint32(i)


@kernel
def _rank(
    indptr: Array, columns: Array, data: Array, known: _RankedGenes, place_bits: int, ends: Array, pad: int,
    out_starts: Array, width: int, out: Array,
) -> None:  # fmt: skip
    lead = len(ends) // 2
    places = (1 << place_bits) - 1
    size = places + FIND_SLACK
    narrow = np.empty((2, size), np.uint32)
    wide = np.empty(size + width, np.int64)
    counters = np.empty(RADIX_COUNTERS, np.uint32)
    exact = np.empty(size, np.uint64)
    ties = np.empty(size, np.int32)
    row_scores = np.empty(size, np.float64)
    flags = np.empty(size, np.uint8)
    keys = ptr(narrow, 0)
    spare = ptr(narrow, size)
    tokens = ptr(wide, 0)
    line = ptr(wide, size)
    pairs = ptr(known.pairs, 0)
    scores = ptr(row_scores, 0)
    equals_next = ptr(flags, 0)
    ids = ptr(line, lead)
    for row in range(len(indptr) - 1):
        n = indptr[row + 1] - indptr[row]
        genes = ptr(columns, indptr[row])
        values = ptr(data, indptr[row])
        count = min(n, width - 2 * lead)
        for i in range(n):
            pair = ptr(pairs, 2 * np.int64(genes[i]))
            scores[i] = np.int64(pair[0]).view(np.float64)
            tokens[i] = pair[1]
        for i in range(n):
            scores[i] = values[i] / scores[i]
        _rough_keys(scores, n, place_bits, keys)
        radix_sort(keys, n, spare, ptr(counters, 0))
        for i in range(count):
            ids[i] = tokens[keys[i] & places]
        for i in range(n - 1):
            equals_next[i] = np.uint8(np.uint32(keys[i] ^ keys[i + 1]) <= np.uint32(places))
        last = -1
        for tie in range(find_outside(equals_next, n - 1, 0, 0, ptr(ties, 0))):
            # Equal rounded scores are sorted again, by whole ones. The token's rank breaks ties.
            first = int(ties[tie])
            if not last < first < count:
                continue
            last = first
            while last < n - 1 and equals_next[last]:
                last += 1
            for i in range(last + 1 - first):
                place = keys[first + i] & places
                exact[i] = (~np.float64(scores[place]).view(np.uint64) & ~known.rank_bits) | known.ranks[genes[place]]
            shell_sort(ptr(exact, 0), last + 1 - first)
            for i in range(first, min(last + 1, count)):
                ids[i] = known.tokens[np.int64(exact[i - first] & known.rank_bits)]
        owned = out_starts[row + 1] - out_starts[row]
        fill(ids, count, owned - lead, pad)
        if lead:
            line[0] = ends[0]
            ids[count] = ends[1]
        write_row(ptr(out, out_starts[row]), 0, owned, line)
    fence()
    keep_alive((narrow, wide, counters, exact, ties, row_scores, flags))
