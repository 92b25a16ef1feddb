"""Carries out RankTokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cellfeed._batch.buffers import Buffers
from cellfeed._batch.sparse import Csr
from cellfeed._batch.tokens import RowSorter, TokenIds, refuse_negative
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed_proto.errors import Error, some
from cellfeed_proto.native import Array, Pointer, keep_alive, kernel, ptr
from cellfeed_proto.rowcodec.lanes import FIND_SLACK, find_outside


class _RankedGenes(NamedTuple):
    """Each gene's median, its token, and that token's place in `tokens`, which ascend."""

    medians: Array
    ids: Array
    ranks: Array
    tokens: Array
    rank_bits: np.uint64


class RankTokeniser:
    def __init__(self, step: RankTokens, genes: Sequence[str]) -> None:
        vocab, aliases = step.vocab, step.aliases or {}
        assert isinstance(vocab, dict)
        assert step.max_length is not None
        spelled = [g.upper() if step.version == 2 and g not in vocab and g not in aliases else g for g in genes]
        names = [aliases.get(gene, gene) for gene in spelled]
        self.token_ids = TokenIds(genes, [vocab.get(name) for name in names], len(vocab), step.unknown)
        if lacking := [name for name in names if name in vocab and step.medians.get(name, 0) <= 0]:
            raise Error(
                f"medians has no positive value for {some(lacking)}; add them, or take those genes out of the vocab"
            )
        tokens, ranks = np.unique(self.token_ids.ids, return_inverse=True)
        medians = np.array([step.medians[name] if name in vocab else 1.0 for name in names])
        rank_bits = np.uint64((1 << len(tokens).bit_length()) - 1)
        self._known = _RankedGenes(medians, self.token_ids.ids, ranks.astype(np.uint64), tokens, rank_bits)
        self._ends = np.array([vocab["<cls>"], vocab["<eos>"]] if step.version == 2 else [], np.int64)
        self._pad, self._max_length = vocab.get("<pad>", 0), step.max_length

    def tokenise(self, matrix: Csr, keys: Array, buffers: Buffers) -> dict[str, Array]:
        known, ends = self._known, self._ends
        refuse_negative(matrix.values, "RankTokens")
        lengths = np.diff(matrix.indptr)
        longest, sorter = int(lengths.max(initial=0)), RowSorter(lengths, np.uint32, buffers)
        _rough_keys(*matrix, known.medians, longest.bit_length(), sorter.starts, sorter.widths, sorter.flat)
        sorter.sort()
        shape = (len(lengths), min(longest + len(ends), self._max_length))
        out = {"gene_ids": buffers.empty(shape, np.int64), "mask": buffers.empty(shape, np.bool_)}
        _emit(*matrix, known, longest.bit_length(), sorter.starts, sorter.flat, ends, self._pad, *out.values())
        return out


@kernel
def _rough_keys(
    indptr: Array, columns: Array, data: Array, medians: Array, place_bits: int,
    starts: Array, widths: Array, flat: Array,
) -> None:  # fmt: skip
    """Keys of 32 bits sort more than twice as fast as keys of 64. Each is a rounded score, then a place in the row."""
    median = ptr(medians, 0)
    for row in range(len(starts)):
        n, keys = indptr[row + 1] - indptr[row], ptr(flat, starts[row])
        genes, values = ptr(columns, indptr[row]), ptr(data, indptr[row])
        for i in range(n):
            # A positive float's bits sort as it does.
            keys[i] = np.float64(values[i] / median[genes[i]]).view(np.uint64) >> np.uint64(32)
        low, high, shift = np.uint32(0xFFFFFFFF), np.uint32(0), 0
        for i in range(n):
            low, high = min(low, keys[i]), max(high, keys[i])
        while n and (np.int64(high) - np.int64(low)) >> shift >> 32 - place_bits:
            shift += 1
        down, up = np.uint32(shift & 31), np.uint32(place_bits & 31)
        for i in range(n):
            keys[i] = np.uint32(np.uint32(high - keys[i]) >> down) << up | np.uint32(i)
        for i in range(n, widths[row]):
            keys[i] = 0xFFFFFFFF


@kernel
def _shell_sort(keys: Pointer, n: int) -> None:
    gap = n
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for i in range(gap, n):
            key, place = keys[i], i
            while place >= gap and keys[place - gap] > key:
                keys[place] = keys[place - gap]
                place -= gap
            keys[place] = key


@kernel
def _emit(
    indptr: Array, columns: Array, data: Array, known: _RankedGenes, place_bits: int, starts: Array, flat: Array,
    ends: Array, pad: int, out: Array, mask: Array,
) -> None:  # fmt: skip
    width, lead, places = out.shape[1], len(ends) // 2, (1 << place_bits) - 1
    exact, ties = np.empty(places, np.uint64), np.empty(places + FIND_SLACK, np.int32)
    row_tokens, flags = np.empty(places, np.int64), np.empty(places + FIND_SLACK, np.uint8)
    for row in range(len(starts)):
        token, tokens, equals_next = ptr(known.ids, 0), ptr(row_tokens, 0), ptr(flags, 0)
        n, keys, ids = indptr[row + 1] - indptr[row], ptr(flat, starts[row]), ptr(out, row * width + lead)
        genes, values, count = ptr(columns, indptr[row]), ptr(data, indptr[row]), min(n, width - 2 * lead)
        for i in range(n):
            tokens[i] = token[genes[i]]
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
                score = np.float64(values[place] / known.medians[genes[place]])
                exact[i] = (~score.view(np.uint64) & ~known.rank_bits) | known.ranks[genes[place]]
            _shell_sort(ptr(exact, 0), last + 1 - first)
            for i in range(first, min(last + 1, count)):
                ids[i] = known.tokens[np.int64(exact[i - first] & known.rank_bits)]
        for i in range(count, width - lead):
            ids[i] = pad
        if lead:
            out[row, 0], ids[count] = ends[0], ends[1]
        for i in range(width):
            mask[row, i] = i < count + 2 * lead
    keep_alive((exact, ties, row_tokens, flags))
