"""Tells whether `predict` was given the model that began a folder.

Equal weights need no call of the function. Other weights may still be the same model, as when a head that is not used
was drawn at random. So the folder's first batch is then run again. Where its results cannot tell, most weights decide.
"""

import dis
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array

_Summary = dict[str, list[float] | str]  # Some of each column of floats, and a hash of any other.
_HOPS = 6  # From the function to a model. An attribute is one or two.
_MOST_HELD = 256  # Of one container's items, so that the user's data is not walked.
_MOST_OBJECTS = 100_000
_SAMPLED = 1_024  # Of a tensor's numbers, and of a column's.
_TOLERANCE = 0.01  # Of a column's norm. bfloat16 rounds by about half of that.


class PredictingModel:
    """`results_of` runs the function on some rows. `world` is the number of ranks that share the cells."""

    def __init__(self, function: Any, results_of: Callable[[Array], dict[str, Array]], world: int) -> None:
        self._results_of = results_of
        self._weights = dict(_weights(function))
        self._shard = _possible_shard(world)

    def witness(self, rows: Array, results: dict[str, Array]) -> dict[str, Any] | None:
        """What a manifest keeps, from the first batch."""
        if not self._weights:
            return None
        return {"weights": self._weights, "shard": self._shard, "rows": rows.tolist(), "results": _summary(results)}

    def differs_from(self, witness: dict[str, Any] | None) -> bool:
        if witness is None or not self._weights or witness["weights"].keys() <= self._weights.keys():
            return False
        changed = sum(size for mark, size in witness["weights"].items() if mark not in self._weights)
        most_changed = 2 * changed > sum(witness["weights"].values())
        if self._shard is not None:  # Shards must all make the same calls, so none may make one more.
            return self._shard == witness["shard"] and most_changed
        rows = np.array(witness["rows"], np.int64)
        now = _summary(self._results_of(rows))
        if _agree(witness["results"], now):
            only_labels = all(isinstance(column, str) for column in now.values())  # Two models may give the same.
            return only_labels and most_changed
        is_sampled = not _agree(now, _summary(self._results_of(rows)), tolerance=_TOLERANCE / 10)
        return most_changed if is_sampled else True


def _summary(results: dict[str, Array]) -> _Summary:
    return {
        name: np.nan_to_num(_some(values.ravel()), posinf=0, neginf=0).tolist()
        if values.dtype.kind == "f"
        else digest(repr(values.tolist()))
        for name, values in results.items()
    }


def _some(flat: Any) -> Any:
    """The step is odd, so that it does not keep to one column of a matrix as wide as a power of two."""
    return flat[:: len(flat) // _SAMPLED | 1]


def _agree(one: _Summary, other: _Summary, tolerance: float = _TOLERANCE) -> bool:
    def are_close(a: list[float] | str, b: list[float] | str) -> bool:
        if isinstance(a, str) or isinstance(b, str) or len(a) != len(b):
            return a == b
        return bool(np.linalg.norm(np.subtract(a, b)) <= tolerance * np.linalg.norm(a))

    return one.keys() == other.keys() and all(are_close(one[name], other[name]) for name in one)


def _possible_shard(world: int) -> list[int] | None:
    """This process's place in its group, if that is not one process for each rank."""
    group = sys.modules.get("torch.distributed")
    if group is None or not group.is_available() or not group.is_initialized() or group.get_world_size() == world:
        return None
    return [group.get_rank(), group.get_world_size()]


def _weights(function: Any) -> Iterator[tuple[str, int]]:
    """A hash and the size of each plain tensor in the torch modules and parameters that a function refers to."""
    if (torch := sys.modules.get("torch")) is None:
        return
    for found in _reached(function, (torch.nn.Module, torch.nn.Parameter)):
        for tensor in (*found.parameters(), *found.buffers()) if isinstance(found, torch.nn.Module) else (found,):
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            if is_plain and not (tensor.is_meta or tensor.is_quantized):
                yield digest(repr(_some(tensor.detach().reshape(-1)).tolist())), tensor.numel()


def _reached(function: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    """The objects of these kinds that it names, or that those which it names hold."""
    seen: dict[int, Any] = {}
    level = [function]
    for _ in range(_HOPS):
        following: list[Any] = []
        for one in level:
            if id(one) in seen or len(seen) >= _MOST_OBJECTS:
                continue
            seen[id(one)] = one
            if issubclass(type(one), kinds):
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
        yield from _globals_in(one.__code__, one.__globals__)
    elif not issubclass(type(one), type | ModuleType):
        yield vars(type(one)).get("__call__")
        yield from gc.get_referents(one)


def _globals_in(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """With the modules' attributes that it reads, and those of the comprehensions and functions inside it."""
    latest = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield (latest := names.get(instruction.argval))
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(latest) is ModuleType:
            yield (latest := vars(latest).get(instruction.argval))
        else:
            latest = None
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_in(inner, names)
