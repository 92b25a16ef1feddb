"""The public preprocessing steps: frozen options that check themselves. `_batch` carries them out.

Users pickle these, as in Lightning's hyperparameters, and a pickle names its class's module. So they must not move.
"""

from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed._preprocess.one_hot import OneHot
from cellfeed._preprocess.rank_tokens import RankTokens
from cellfeed._preprocess.scale import Log1p, Normalize

Step = Normalize | Log1p | GeneTokens | RankTokens | OneHot
# Steps come in this order, with at most one from each stage.
STAGES = {Normalize: 0, Log1p: 1, GeneTokens: 2, RankTokens: 2, OneHot: 2}
