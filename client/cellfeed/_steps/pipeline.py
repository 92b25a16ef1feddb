"""Preprocessing: kernels over whole batches, whose random choices are keyed on seed, epoch and position."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cellfeed import _checks as check
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.gene_tokens import GeneTokeniser
from cellfeed._batch.mask import Masker
from cellfeed._batch.rank_tokens import RankTokeniser
from cellfeed._batch.scale import factors_for, scale
from cellfeed._batch.sparse import Csr
from cellfeed._batch.thin import thin
from cellfeed._preprocess import STAGES, Step
from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed._preprocess.mask import Mask
from cellfeed._preprocess.one_hot import OneHot
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed._preprocess.scale import Log1p, Normalize
from cellfeed._preprocess.thin import Thin
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import MATRIX, Finding, is_enough
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.scaling import UNSCALED, Scaling
from cellfeed_proto.scales import LINEAR, unfit_values
from cellfeed_proto.v1 import feed_pb2 as pb


class Pipeline:
    """The steps apply to X alone. Call `bind` before use."""

    def __init__(self, steps: Any, has_matrix: bool) -> None:
        self.steps: tuple[Step, ...] = check.items("preprocess", steps)
        for step in self.steps:
            if type(step) not in STAGES:
                raise Error(
                    f"preprocess has {short(step)}; give Thin, Normalize(), Log1p(), GeneTokens, RankTokens, OneHot or "
                    "Mask, and pass your own function as transform="
                )
            if not has_matrix and not isinstance(step, OneHot):
                raise Error(f"{type(step).__name__} works on X, and layer is None; give a layer")
        stages = [STAGES[type(step)] for step in self.steps]
        if stages != sorted(set(stages)):
            raise Error(
                "preprocess takes Thin, then Normalize, then Log1p, then at most one of GeneTokens, RankTokens and "
                "OneHot, then Mask"
            )
        self.thin = next((step for step in self.steps if isinstance(step, Thin)), None)
        self.normalize = next((step for step in self.steps if isinstance(step, Normalize)), None)
        self._log = any(isinstance(step, Log1p) for step in self.steps)
        self.scales = self._log or self.normalize is not None
        self.encoder = next((step for step in self.steps if isinstance(step, GeneTokens | RankTokens | OneHot)), None)
        self.one_hot = self.encoder if isinstance(self.encoder, OneHot) else None
        self._mask = next((step for step in self.steps if isinstance(step, Mask)), None)
        if self._mask is not None and not isinstance(self.encoder, GeneTokens | RankTokens):
            raise Error("Mask works on tokens; put GeneTokens or RankTokens before it")
        self.masks_values = self._mask is not None and self._mask.on == "values"
        if self.masks_values and isinstance(self.encoder, RankTokens):
            raise Error("RankTokens gives no values to mask; pass on='tokens', or use GeneTokens")
        self.is_random = self.encoder is not None or self.thin is not None
        self.per_cell = isinstance(self.encoder, GeneTokens | OneHot) and self.encoder.per_cell
        # The fields that the steps need from the server, and those of them that they take as bytes.
        self.raw_text = [] if self.one_hot is None else [f"text/{self.one_hot.column}"]
        needs_totals = self.normalize is not None or (self.thin is not None and self.thin.total is not None)
        self.fields = [*self.raw_text, "obs/feed_total"] if needs_totals else self.raw_text
        self._masker: Masker | None = None
        self.tokeniser: GeneTokeniser | RankTokeniser | None = None

    def bind(self, genes: Sequence[str]) -> None:
        if isinstance(self.encoder, GeneTokens):
            self.tokeniser = GeneTokeniser(self.encoder, genes)
        elif isinstance(self.encoder, RankTokens):
            self.tokeniser = RankTokeniser(self.encoder, genes)
        else:
            return
        if self._mask is not None:
            self._masker = Masker(self._mask, self.encoder, self.tokeniser.token_ids)

    def findings(self, scales: Sequence[pb.Scale]) -> Iterator[Finding]:
        """What speaks against these steps for this data."""
        if self.thin is not None:
            yield from unfit_values(scales, "Thin")
        elif step := next((step for step in self.steps if isinstance(step, Normalize | Log1p | RankTokens)), None):
            yield from unfit_values(scales, type(step).__name__, LINEAR)
        if self.tokeniser is not None:
            yield from self.tokeniser.token_ids.findings

    def unranked(self) -> Iterator[Finding]:
        """For genes that the caller did not choose. A rank means something only among all of a cell's genes."""
        if isinstance(self.encoder, RankTokens) and self.tokeniser is not None:
            known, listed = len(self.tokeniser.token_ids.distinct), len(self.encoder.medians)
            if not self.tokeniser.token_ids.findings and not is_enough(known, listed):
                cause = f"the data has only {known:,} of the vocab's {listed:,} genes, so its ranks would not compare"
                remedy = "use a layer that has all genes, such as 'raw', or list these in genes="
                yield Finding("unmeasured_genes", cause, remedy, MATRIX)

    def matrix(
        self, unpack: Callable[[Scaling], Csr], totals: Array | None, n_rows: int, working: str, dtype: str
    ) -> Csr:
        """X, selected and scaled. `unpack` gives values of type `working`, and can scale float32 as it goes.

        With Thin, which comes first and needs the cells' keys, all of that is left to `thinned`.
        """
        if self.thin is not None:
            return unpack(UNSCALED)
        selects = self.tokeniser is not None and self.tokeniser.token_ids.changes
        if working == "float32" and dtype != "float64" and not selects:
            return unpack(self._scaling(totals, n_rows))
        return self._select_and_scale(unpack(UNSCALED), totals, dtype)

    def thinned(self, matrix: Csr, totals: Array | None, keys: Array, dtype: str) -> Csr:
        """Finishes what `matrix` gave."""
        if self.thin is None:
            return matrix
        return self._select_and_scale(*thin(self.thin, matrix, totals, keys), dtype)

    def tokens(self, matrix: Csr, keys: Array, buffers: Buffers) -> dict[str, Array]:
        assert self.tokeniser is not None
        tokens, rows = self.tokeniser.tokenise(matrix, keys, buffers)
        tokens.update(rows.bounds(buffers))
        if self._masker is not None:
            self._masker.mask(tokens, rows, keys, buffers)
        return tokens

    def _scaling(self, totals: Array | None, n_rows: int) -> Scaling:
        target = None if self.normalize is None else self.normalize.target_sum
        return factors_for(n_rows, totals, target, self._log) if self.scales else UNSCALED

    def _select_and_scale(self, matrix: Csr, totals: Array | None, dtype: str) -> Csr:
        if self.tokeniser is not None and self.tokeniser.token_ids.changes:
            matrix = self.tokeniser.token_ids.select(matrix)
        if not self.scales:
            return matrix
        return scale(matrix, self._scaling(totals, len(matrix.indptr) - 1), dtype == "float64")
