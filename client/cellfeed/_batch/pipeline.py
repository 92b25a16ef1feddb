"""Preprocessing: kernels over whole batches, whose random choices are keyed on seed, epoch and position."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cellfeed import _checks as check
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.sparse import Csr
from cellfeed._batch.tokens import Slots
from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed._preprocess.one_hot import OneHot
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed._preprocess.scale import Log1p, Normalize, factors_for, scale
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.scaling import UNSCALED, Scaling
from cellfeed_proto.v1 import feed_pb2 as pb

Step = Normalize | Log1p | GeneTokens | RankTokens | OneHot
STAGES = {Normalize: 0, Log1p: 1, GeneTokens: 2, RankTokens: 2, OneHot: 2}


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
        self.encoder = self.steps[-1] if 2 in stages else None
        self.one_hot = self.encoder if isinstance(self.encoder, OneHot) else None
        self.tokenise: Callable[[Csr, Array, Buffers], dict[str, Array]] | None = None
        self._slots: Slots | None = None

    def bind(self, genes: Sequence[str]) -> None:
        if isinstance(self.encoder, GeneTokens | RankTokens):
            self._slots, self.tokenise = self.encoder._bind(genes)

    def doubts(self, prepared: pb.Prepared) -> Iterator[str]:
        """What speaks against these steps for this data."""
        for_counts = [type(step).__name__ for step in self.steps if isinstance(step, Normalize | Log1p | RankTokens)]
        unfit = {"holds negative values": prepared.negative_sources, "looks log-transformed": prepared.logged_sources}
        for how, sources in unfit.items():
            if for_counts and sources:
                yield (
                    f"{for_counts[0]} is meant for counts, and the layer {how} in {some(sources, 3)}; "
                    "choose a layer of counts with layer=, or leave the step out"
                )
        if self._slots is not None and self._slots.doubt:
            yield self._slots.doubt

    def matrix(
        self, unpack: Callable[[Scaling], Csr], totals: Array | None, n_rows: int, working: str, dtype: str
    ) -> Csr:
        """X, selected and scaled. `unpack` gives values of type `working`, and can scale float32 as it goes."""
        target = None if self.normalize is None else self.normalize.target_sum
        by = factors_for(n_rows, totals, target, self._log) if self.scales else UNSCALED
        slots = self._slots if self._slots is not None and self._slots.changes else None
        if slots is None and working == "float32" and dtype != "float64":
            return unpack(by)
        matrix = unpack(UNSCALED) if slots is None else slots.select(unpack(UNSCALED))
        return scale(matrix, by, dtype == "float64") if self.scales else matrix
