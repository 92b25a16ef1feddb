"""Tells whether `predict` was given the model that began a folder.

Equal weights need no call of the function. Other weights may still be the same model, as when a head that is not used
was drawn at random. Then the folder's first batch is run again, and the results decide.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array

_HOPS = 6  # From the function to a model. An attribute is one or two.
_MOST_HELD = 256  # Of one container's items, so that the user's data is not walked.
_MOST_OBJECTS = 100_000
_SAMPLED = 1_024  # Of a tensor's numbers, and of a column's.
_TOLERANCE = 1e-3  # Of a column's norm: devices round differently.


@dataclass(frozen=True)
class PredictingModel:
    weights: str | None  # A hash. None where they are not known.
    results_of: Callable[[Array], dict[str, Array]]  # Runs the function on these rows.

    def witness(self, rows: Array, results: dict[str, Array]) -> dict[str, Any] | None:
        """What a manifest keeps of the first batch."""
        if self.weights is None:
            return None
        return {"weights": self.weights, "rows": rows.tolist(), "results": _summary(results)}

    def differs_from(self, witness: dict[str, Any] | None) -> bool:
        if witness is None or self.weights in (None, witness["weights"]):
            return False
        then = witness["results"]
        if not any(isinstance(column, list) for column in then.values()):
            return True  # Two models may well give one batch the same labels.
        now = _summary(self.results_of(np.array(witness["rows"], np.int64)))
        return now.keys() != then.keys() or not all(_are_close(then[name], now[name]) for name in then)


def _summary(results: dict[str, Array]) -> dict[str, list[float] | str]:
    """Some of each column of floats, and a hash of any other."""
    return {
        name: np.nan_to_num(_some(values.ravel()), posinf=0, neginf=0).tolist()
        if values.dtype.kind == "f"
        else digest(repr(values.tolist()))
        for name, values in results.items()
    }


def _some(flat: Any) -> Any:
    """The step is odd, so that it does not keep to one column of a matrix as wide as a power of two."""
    return flat[:: len(flat) // _SAMPLED | 1]


def _are_close(then: list[float] | str, now: list[float] | str) -> bool:
    if isinstance(then, str) or isinstance(now, str) or len(then) != len(now):
        return then == now
    return bool(np.linalg.norm(np.subtract(then, now)) <= _TOLERANCE * np.linalg.norm(then))


def weights_of(function: Callable[[Any], Any], world: int) -> str | None:
    """A hash of the parameters of the torch modules that a function refers to.

    It is None if there are none, or if processes may hold shards of one model, since those must make the same calls.
    """
    if (torch := sys.modules.get("torch")) is None:
        return None
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() != world:
        return None
    hashes = set()
    for module in _reached(function, torch.nn.Module):
        for tensor in module.parameters():
            if type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided and not tensor.is_meta:
                numbers = _some(tensor.detach().reshape(-1)).cpu().to(torch.float32)
                hashes.add(digest(numbers.numpy().tobytes()))
    return digest(*sorted(hashes)) if hashes else None


def _reached(function: Callable[[Any], Any], kind: type) -> Iterator[Any]:
    """The objects of a kind that it names, or that those which it names hold."""
    seen: dict[int, Any] = {}
    level = [function]
    for _ in range(_HOPS):
        following: list[Any] = []
        for one in level:
            if id(one) in seen or len(seen) >= _MOST_OBJECTS:
                continue
            seen[id(one)] = one
            if issubclass(type(one), kind):
                yield one
            else:
                following += islice(_held_by(one), _MOST_HELD)
        level = following


def _held_by(one: Any) -> Iterator[Any]:
    if type(one) is FunctionType:
        yield from (*(one.__defaults__ or ()), *(one.__kwdefaults__ or {}).values())
        for cell in one.__closure__ or ():
            with suppress(ValueError):  # Its variable is not yet set.
                yield cell.cell_contents
        yield from (one.__globals__[name] for name in _names(one.__code__) if name in one.__globals__)
    elif not issubclass(type(one), type | ModuleType):
        yield from gc.get_referents(one)


def _names(code: Any) -> Iterator[str]:
    """With those of the comprehensions and functions inside it."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
