"""Carries out the steps: kernels over runs of batches, whose random choices are keyed on seed, epoch and position."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cellfeed import _checks as check
from cellfeed._arrays import Csr
from cellfeed._memory import Buffers, Cut
from cellfeed._steps import Recipe, Step
from cellfeed._steps.gene_tokens import GeneTokens
from cellfeed._steps.mask import Mask
from cellfeed._steps.one_hot import OneHot
from cellfeed._steps.own import Map
from cellfeed._steps.rank_tokens import RankTokens
from cellfeed._steps.scale import Log1p, Normalize, factors_for, scale, totals_of
from cellfeed._steps.thin import Thin
from cellfeed._steps.tokens import Tokeniser
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.decoder import UNSCALED, Scaling
from cellfeed_proto.scales import unfit_values
from cellfeed_proto.v1 import feed_pb2 as pb

STEPS = (Thin, Normalize, Log1p, GeneTokens, RankTokens, OneHot, Mask, Map)


class Pipeline:
    """The steps apply to X alone. Call `bind` before use."""

    def __init__(self, steps: Any, has_matrix: bool) -> None:
        self.steps = _checked(steps, has_matrix)
        self.recipe = Recipe()
        for step in self.steps:
            step.add_to(self.recipe)
        self.scales = self.recipe.log or self.recipe.target_sum is not None
        self.tokeniser: Tokeniser | None = None
        self._masker: Any = None

    def bind(self, genes: Sequence[str]) -> None:
        if self.recipe.tokeniser is not None:
            self.tokeniser = self.recipe.tokeniser(genes)
            if self.recipe.masker is not None:
                self._masker = self.recipe.masker(self.tokeniser)

    def findings(self, scales: Sequence[pb.Scale], genes_are_chosen: bool = True) -> Iterator[Finding]:
        """What speaks against these steps for this data. Of the steps that mind its scale, only the first sees it."""
        for step in self.steps:
            if step.fit_scales is not None:
                yield from unfit_values(scales, type(step).__name__, step.fit_scales)
                break
        if self.tokeniser is not None:
            yield from self.tokeniser.findings(genes_are_chosen)

    def matrix(
        self, unpack: Callable[[Scaling], Csr], totals: Array | None, n_rows: int, working: str, dtype: str
    ) -> Csr:
        """X, selected and scaled. `unpack` gives values of type `working`, and can scale float32 as it goes.

        With Thin, which comes first and needs the cells' keys, all of that is left to `thinned`.
        """
        if self.recipe.thin is not None:
            return unpack(UNSCALED)
        selects = self.tokeniser is not None and self.tokeniser.token_ids.changes
        if working == "float32" and dtype != "float64" and not selects and not self.recipe.total_of_genes:
            return unpack(self._scaling(totals, n_rows))
        return self._select_and_scale(unpack(UNSCALED), totals, dtype)

    def thinned(self, matrix: Csr, totals: Array | None, keys: Array, dtype: str) -> Csr:
        """Finishes what `matrix` gave."""
        if self.recipe.thin is None:
            return matrix
        return self._select_and_scale(*self.recipe.thin(matrix, totals, keys), dtype)

    def tokens(self, matrix: Csr, cells: Cut, keys: Array, buffers: Buffers) -> dict[str, tuple[Array, Cut]]:
        """Flat arrays, and where the batches lie in each."""
        assert self.tokeniser is not None
        tokens, rows = self.tokeniser.tokenise(matrix, cells, keys, buffers)
        parts = {name: (values, rows.cut) for name, values in tokens.items()} | rows.bounds(buffers)
        if self._masker is not None:
            parts["labels"] = self._masker.mask(tokens, rows, keys, buffers), rows.cut
        return parts

    def _scaling(self, totals: Array | None, n_rows: int) -> Scaling:
        return factors_for(n_rows, totals, self.recipe.target_sum, self.recipe.log) if self.scales else UNSCALED

    def _select_and_scale(self, matrix: Csr, totals: Array | None, dtype: str) -> Csr:
        if self.recipe.total_of_genes:
            totals = totals_of(matrix)
        if self.tokeniser is not None and self.tokeniser.token_ids.changes:
            matrix = self.tokeniser.token_ids.select(matrix)
        if not self.scales:
            return matrix
        return scale(matrix, self._scaling(totals, len(matrix.indptr) - 1), dtype == "float64")


def _checked(given: Any, has_matrix: bool) -> tuple[Step, ...]:
    steps = check.items("preprocess", given)
    for step in steps:
        if type(step) not in STEPS:
            raise Error(
                f"preprocess has {short(step)}; give Thin, Normalize(), Log1p(), GeneTokens, RankTokens, OneHot or "
                "Mask, and pass your own function as Map(function)"
            )
        if step.needs_matrix and not has_matrix:
            raise Error(f"{type(step).__name__} works on X, and layer is None; give a layer")
    stages = [step.stage for step in steps]
    if stages != sorted(set(stages)):
        raise Error(
            "preprocess takes Thin, then Normalize, then Log1p, then at most one of GeneTokens, RankTokens and "
            "OneHot, then Mask, then one Map"
        )
    return steps
