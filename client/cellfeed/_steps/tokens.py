"""What both tokenisers share: from genes to token ids, and writing rows out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfeed._batch.sparse import Csr
from cellfeed_proto.errors import Error, some
from cellfeed_proto.findings import MATRIX, Finding
from cellfeed_proto.native import Array, Pointer, kernel, ptr

# A vocabulary may be a panel, or cover several species. One that matches less than this is a mistake.
_FEW_OF_THE_SHORTER, _FEW_OF_THE_GENES = 0.2, 0.001


class TokenIds:
    """Each gene's token id. Genes with none are dropped, and genes that share one are summed."""

    def __init__(self, genes: Sequence[str], ids: Sequence[int | None], n_tokens: int, unknown: str) -> None:
        lacking = [gene for gene, id_ in zip(genes, ids, strict=True) if id_ is None]
        if lacking and (unknown == "error" or len(lacking) == len(genes)):
            remedy = "check that both name genes the same way" if len(lacking) == len(genes) else "pass unknown='drop'"
            raise Error(f"the vocab lacks {len(lacking):,} of the {len(genes):,} genes: {some(lacking)}; {remedy}")
        known = len(genes) - len(lacking)
        self.findings: list[Finding] = []
        if known < max(_FEW_OF_THE_SHORTER * min(len(genes), n_tokens), _FEW_OF_THE_GENES * len(genes)):
            cause = f"the vocab has only {known:,} of the {len(genes):,} genes and lacks {some(lacking, 3)}"
            remedy = "check that both name genes the same way, or choose the genes with genes="
            self.findings.append(Finding("unmeasured_genes", cause, remedy, MATRIX))
        first: dict[int, int] = {}
        self._target = np.array(
            [-1 if id_ is None else first.setdefault(id_, i) for i, id_ in enumerate(ids)], np.int32
        )
        self.ids = np.array([id_ or 0 for id_ in ids], np.int64)
        self.distinct = np.array(sorted(first), np.int64)
        self.changes = len(first) < len(genes)

    def select(self, matrix: Csr) -> Csr:
        """In place."""
        kept, cancelled = _select(*matrix, self._target)
        matrix = Csr(matrix.indptr, matrix.columns[:kept], matrix.values[:kept])
        return matrix.without_zeros() if cancelled else matrix


@kernel
def _select(indptr: Array, all_columns: Array, all_values: Array, targets: Array) -> tuple[int, bool]:
    columns, values, target = ptr(all_columns, 0), ptr(all_values, 0), ptr(targets, 0)
    kept, stop, cancelled = 0, 0, False
    for row in range(len(indptr) - 1):
        start, stop, first = stop, indptr[row + 1], kept
        for i in range(start, stop):
            column, value = target[columns[i]], values[i]
            if (column >= 0) & (column != columns[i]):
                # A later copy of a gene joins the first, which keeps the row sorted.
                place = first + np.searchsorted(all_columns[first:kept], column)
                if place < kept and columns[place] == column:
                    values[place] += value
                    cancelled |= values[place] == 0
                    continue
                for j in range(kept, place, -1):
                    columns[j], values[j] = columns[j - 1], values[j - 1]
                columns[place], values[place] = column, value
            else:
                columns[kept], values[kept] = column, value
            kept += column >= 0
        indptr[row + 1] = kept
    return kept, cancelled


@kernel
def fill(target: Pointer, start: int, stop: int, value: Any) -> None:
    for i in range(start, stop):
        target[i] = value


def refuse_negative(values: Array, step: str) -> None:
    if len(values) and not values.min() >= 0:
        raise Error(f"{step} needs counts, and X holds {values[~(values >= 0)][0]}; choose a layer of counts")
