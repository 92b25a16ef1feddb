"""Shuffled, sharded single-cell minibatches from a cellfeed server. docs/reference.md describes every name."""

import importlib
from typing import TYPE_CHECKING, Any

from cellfeed_proto.errors import Error
from cellfeed_proto.errors import Warning as Warning  # Not in __all__, where it would hide the built-in.

if TYPE_CHECKING:
    from cellfeed._client import connect
    from cellfeed._connection import Connection
    from cellfeed._dataset import RemoteDataset
    from cellfeed._local import local
    from cellfeed._options import Controls, Grouped, Labels, Sequential, Shuffle, Split, Text, Weighted
    from cellfeed._preprocess.gene_tokens import GeneTokens
    from cellfeed._preprocess.mask import Mask
    from cellfeed._preprocess.one_hot import OneHot
    from cellfeed._preprocess.rank_tokens import RankTokens
    from cellfeed._preprocess.scale import Log1p, Normalize
    from cellfeed._preprocess.thin import Thin
    from cellfeed.integrations.lightning import RemoteDataModule as RemoteDataModule

__version__ = "0.1.0"
__all__ = [
    "Connection",
    "Controls",
    "Error",
    "GeneTokens",
    "Grouped",
    "Labels",
    "Log1p",
    "Mask",
    "Normalize",
    "OneHot",
    "RankTokens",
    "RemoteDataset",
    "Sequential",
    "Shuffle",
    "Split",
    "Text",
    "Thin",
    "Weighted",
    "connect",
    "local",
]

# Names load at first use, so that importing the package, as the server's command does, never imports torch.
_MODULES = {
    "connect": "_client",
    "Connection": "_connection",
    "RemoteDataset": "_dataset",
    "local": "_local",
    "GeneTokens": "_preprocess.gene_tokens",
    "Mask": "_preprocess.mask",
    "Thin": "_preprocess.thin",
    "OneHot": "_preprocess.one_hot",
    "RankTokens": "_preprocess.rank_tokens",
    "Log1p": "_preprocess.scale",
    "Normalize": "_preprocess.scale",
    # Not in __all__, since it needs an extra.
    "RemoteDataModule": "integrations.lightning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__ and name not in _MODULES:
            raise AttributeError(f"module 'cellfeed' has no attribute {name!r}")
        return getattr(importlib.import_module(f"cellfeed.{_MODULES.get(name, '_options')}"), name)

    def __dir__() -> list[str]:
        return __all__
