"""All that earlier releases' stored data needs: states, provenance records, and what a framework's checkpoint pickled.

The package imports this at once, so it imports next to nothing. An earlier state's "sources" need no change: they are
a mapping with no list, whose marks may be empty text.
"""

import importlib
import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from cellfeed_proto.errors import Error

# A pickle names the module of each class in it. These are the ones that options and RemoteDatasets have named.
_STEPS = ("gene_tokens", "mask", "one_hot", "rank_tokens", "scale", "thin")
_MOVED = {
    "_preprocess": "_steps.pipeline",
    **{f"_preprocess.{name}": f"_steps.{name}" for name in _STEPS},
    **{f"_batch.{name}": f"_steps.{name}" for name in ("gene_tokens", "mask", "pipeline", "rank_tokens", "tokens")},
    "_batch.columns": "_batch.assembler",
    "_epochs.dealer": "_deal",
}
_LATER_ORDER_FIELDS: dict[str, dict[str, Any]] = {
    "Shuffle": {"bucket_by": None, "bucket_size": 256},
    "Weighted": {"replace": True},
}
NO_SOURCES_HINT = "If sources were added since, create the dataset with sources=dict.fromkeys(the earlier ids). "


class _MovedModules:
    """Asked for a module that Python has found nowhere else, it gives one that hands out its successor's names."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "cellfeed" or module not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=module == "_preprocess")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind will do."""

    def exec_module(self, module: ModuleType) -> None:
        successor = importlib.import_module(f"cellfeed.{_MOVED[module.__name__.partition('.')[2]]}")
        vars(module)["__getattr__"] = partial(getattr, successor)


def find_moved_modules() -> None:
    """An option that is unpickled gets the defaults of later fields from its class."""
    sys.meta_path.append(_MovedModules())


def require_current(dataset: object) -> None:
    """An earlier release's pickled RemoteDataset loads, since a checkpoint may hold it, and still gives its state."""
    if "_meeting" not in vars(dataset):
        raise Error(
            "this RemoteDataset was pickled by an earlier release of cellfeed, and cannot be read; "
            "make it again, and give this one's state_dict() to its load_state_dict"
        )


def current_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """With the fields that were added since it was saved. Its "sources" are None if it has none."""
    current = {"sources": None, **state}
    if isinstance(order := state.get("order"), Mapping):
        current["order"] = {**order, **_LATER_ORDER_FIELDS.get(str(order.get("kind")), {}), **order}
    return current


def current_split(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a recorded or pickled Split. One with no `by` had the rule that is now called "feed_cell"."""
    return {"missing": None, "by_cell": None, **fields, "by": fields["by"] or "feed_cell"}


def ids_unlike_names(served: list[str]) -> list[str]:
    """For a record that holds no ids. Its ids were most likely files' names, so those with folders may have moved."""
    return [name for name in served if "/" in name]
