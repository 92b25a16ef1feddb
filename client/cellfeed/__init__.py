"""Shuffled, sharded single-cell minibatches from a cellfeed server.

`local(path)` starts a server, `RemoteDataset(address, batch_size=...)` streams from one, and `connect(address)` asks
it questions. Every failure is an `Error`, and every warning a `Warning`.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from cellfeed import _migrations
from cellfeed_proto.errors import Error
from cellfeed_proto.errors import Warning as Warning  # Not in __all__, where it would hide the built-in.

if TYPE_CHECKING:
    from cellfeed._client import connect
    from cellfeed._connection import Connection
    from cellfeed._dataset import RemoteDataset
    from cellfeed._local import local
    from cellfeed._options import (
        Batches,
        Controls,
        Grouped,
        Labels,
        Neighbors,
        Sequential,
        Shuffle,
        Split,
        Text,
        Weighted,
    )
    from cellfeed._predict import predict
    from cellfeed._steps.gene_tokens import GeneTokens
    from cellfeed._steps.mask import Mask
    from cellfeed._steps.one_hot import OneHot
    from cellfeed._steps.own import Map
    from cellfeed._steps.rank_tokens import RankTokens
    from cellfeed._steps.scale import Log1p, Normalize
    from cellfeed._steps.thin import Thin
    from cellfeed.integrations.lightning import RemoteDataModule as RemoteDataModule

__version__ = "0.1.0"
__all__ = [
    "Batches",
    "Connection",
    "Controls",
    "Error",
    "GeneTokens",
    "Grouped",
    "Labels",
    "Log1p",
    "Map",
    "Mask",
    "Neighbors",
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
    "predict",
]

# Names load at first use, so that importing the package, as the server's command does, never imports torch.
_MODULES = {
    "connect": "_client",
    "Connection": "_connection",
    "RemoteDataset": "_dataset",
    "local": "_local",
    "predict": "_predict",
    "GeneTokens": "_steps.gene_tokens",
    "Map": "_steps.own",
    "Mask": "_steps.mask",
    "Thin": "_steps.thin",
    "OneHot": "_steps.one_hot",
    "RankTokens": "_steps.rank_tokens",
    "Log1p": "_steps.scale",
    "Normalize": "_steps.scale",
    # Not in __all__, since it needs an extra.
    "RemoteDataModule": "integrations.lightning",
}

if sys.platform == "win32":
    raise ImportError("cellfeed needs Linux or macOS; on Windows, install and run it in WSL")

_migrations.find_moved_modules()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__ and name not in _MODULES:
            raise AttributeError(f"module 'cellfeed' has no attribute {name!r}")
        return getattr(importlib.import_module(f"cellfeed.{_MODULES.get(name, '_options')}"), name)

    def __dir__() -> list[str]:
        return __all__
