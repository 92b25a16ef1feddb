"""A first opening of a TileDB or SOMA store, in a helper process. It shows only whether the library survives it."""

import importlib
from contextlib import suppress
from typing import Any

_LIBRARIES = {"soma": "tiledbsoma", "tiledb": "tiledb"}
_DEEPEST = 5


def load(kind: str) -> None:
    with suppress(ImportError):  # Whoever needs it names the extra.
        importlib.import_module(_LIBRARIES[kind])


def open_all(kind: str, uri: str, config: dict[str, str], timestamp: int) -> None:
    """The server meets any ordinary error again, and explains it."""
    with suppress(Exception):
        library = importlib.import_module(_LIBRARIES[kind])
        if kind == "soma":
            context = library.SOMATileDBContext(tiledb_config=config)
            with library.open(uri, "r", context=context, tiledb_timestamp=timestamp) as top:
                _look_at_soma(top, _DEEPEST)
        else:
            with library.open(uri, "r", ctx=library.Ctx(config), timestamp=timestamp) as array:
                dict(array.meta)
                array.multi_index[tuple(low for low, _ in array.nonempty_domain())]


def _look_at_soma(item: Any, depth: int) -> None:
    """Reading one entry makes the library load the index of an array's tiles."""
    dict(item.metadata)
    if hasattr(item, "non_empty_domain"):
        entry = item.read(tuple(slice(low, low) for low, _ in item.non_empty_domain()))
        if getattr(item, "is_sparse", True):
            next(entry.tables() if hasattr(entry, "tables") else entry)
        return
    for name in item if depth else ():
        if name not in ("obsp", "varp", "varm", "uns", "spatial"):
            with suppress(Exception):
                _look_at_soma(item[name], depth - 1)
