"""Preprocessing: kernels over whole batches, whose random choices are keyed on seed, epoch and position."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cellfeed import _checks as check
from cellfeed._batch.gene_tokens import GeneTokeniser
from cellfeed._batch.rank_tokens import RankTokeniser
from cellfeed._batch.scale import factors_for, scale
from cellfeed._batch.sparse import Csr
from cellfeed._preprocess import STAGES, Step
from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed._preprocess.one_hot import OneHot
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed._preprocess.scale import Log1p, Normalize
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.scaling import UNSCALED, Scaling
from cellfeed_proto.v1 import feed_pb2 as pb


class Pipeline:
    """The steps apply to X alone. Call `bind` before use."""

    def __init__(self, steps: Any, has_matrix: bool) -> None:
        self.steps: tuple[Step, ...] = check.items("preprocess", steps)
        for step in self.steps:
            if type(step) not in STAGES:
                raise Error(
                    f"preprocess has {short(step)}; give Normalize(), Log1p(), GeneTokens, RankTokens or OneHot, "
                    "and pass your own function as transform="
                )
            if not has_matrix and not isinstance(step, OneHot):
                raise Error(f"{type(step).__name__} works on X, and layer is None; give a layer")
        stages = [STAGES[type(step)] for step in self.steps]
        if stages != sorted(set(stages)):
            raise Error("preprocess takes Normalize, then Log1p, then at most one of GeneTokens, RankTokens and OneHot")
        self.normalize = next((step for step in self.steps if isinstance(step, Normalize)), None)
        self._log = any(isinstance(step, Log1p) for step in self.steps)
        self.scales = self._log or self.normalize is not None
        self.encoder = next((step for step in self.steps if isinstance(step, GeneTokens | RankTokens | OneHot)), None)
        self.one_hot = self.encoder if isinstance(self.encoder, OneHot) else None
        # The fields that the steps need from the server, and those of them that they take as bytes.
        self.raw_text = [] if self.one_hot is None else [f"text/{self.one_hot.column}"]
        self.fields = self.raw_text if self.normalize is None else [*self.raw_text, "obs/feed_total"]
        self.tokeniser: GeneTokeniser | RankTokeniser | None = None

    def bind(self, genes: Sequence[str]) -> None:
        if isinstance(self.encoder, GeneTokens):
            self.tokeniser = GeneTokeniser(self.encoder, genes)
        elif isinstance(self.encoder, RankTokens):
            self.tokeniser = RankTokeniser(self.encoder, genes)

    def warnings(self, prepared: pb.Prepared) -> Iterator[str]:
        """What speaks against these steps for this data."""
        for_counts = [type(step).__name__ for step in self.steps if isinstance(step, Normalize | Log1p | RankTokens)]
        unfit = {"holds negative values": prepared.negative_sources, "looks log-transformed": prepared.logged_sources}
        for how, sources in unfit.items():
            if for_counts and sources:
                yield (
                    f"{for_counts[0]} is meant for counts, and the layer {how} in {some(sources, 3)}; "
                    "choose a layer of counts with layer=, or leave the step out"
                )
        if self.tokeniser is not None and self.tokeniser.token_ids.warning:
            yield self.tokeniser.token_ids.warning

    def matrix(
        self, unpack: Callable[[Scaling], Csr], totals: Array | None, n_rows: int, working: str, dtype: str
    ) -> Csr:
        """X, selected and scaled. `unpack` gives values of type `working`, and can scale float32 as it goes."""
        target = None if self.normalize is None else self.normalize.target_sum
        by = factors_for(n_rows, totals, target, self._log) if self.scales else UNSCALED
        if self.tokeniser is not None and self.tokeniser.token_ids.changes:
            matrix = self.tokeniser.token_ids.select(unpack(UNSCALED))
        elif working == "float32" and dtype != "float64":
            return unpack(by)
        else:
            matrix = unpack(UNSCALED)
        return scale(matrix, by, dtype == "float64") if self.scales else matrix
