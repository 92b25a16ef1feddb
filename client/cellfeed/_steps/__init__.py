"""The public preprocessing steps: frozen options that check themselves. `_batch` carries them out.

Users pickle these, as in Lightning's hyperparameters, and a pickle names its class's module. So they must not move.
"""

from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed._preprocess.mask import Mask
from cellfeed._preprocess.one_hot import OneHot
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed._preprocess.scale import Log1p, Normalize
from cellfeed._preprocess.thin import Thin

__all__ = ["STAGES", "GeneTokens", "Log1p", "Mask", "Normalize", "OneHot", "RankTokens", "Step", "Thin"]

Step = Thin | Normalize | Log1p | GeneTokens | RankTokens | OneHot | Mask
# Steps come in this order, with at most one from each stage.
STAGES = {Thin: 0, Normalize: 1, Log1p: 2, GeneTokens: 3, RankTokens: 3, OneHot: 3, Mask: 4}
