"""A step of the caller's own."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from cellfeed import _checks as check
from cellfeed._steps import Recipe, Step
from cellfeed_proto.errors import Error, short
from cellfeed_proto.native import Array


@dataclass(frozen=True)
class Map(Step):
    """The last step: `function(batch, seeds)` returns the batch, which it may change in place.

    It gets the batch in the dataset's layout, before that goes to a device. It runs in the prefetch threads, several
    calls at a time, and the batches keep their order. `seeds` is a NumPy uint64 for each cell, keyed like the other
    random steps: draw from those alone, and batches stay the same on any ranks and after a resume. `per_cell` keys the
    random choices of every step on the cell alone, for evaluation.
    """

    function: Callable[[dict[str, Any], Array], Any]
    _: KW_ONLY
    per_cell: bool = False

    stage = 5
    needs_matrix = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise Error(f"Map({short(self.function)}) cannot be called; give a function of the batch and its seeds")
        check.settle(self, per_cell=check.flag("per_cell", self.per_cell))

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # Of a partial.
        return getattr(function, "__qualname__", type(function).__qualname__)

    def add_to(self, recipe: Recipe) -> None:
        recipe.own = self._apply
        recipe.is_random = True
        recipe.per_cell |= self.per_cell

    def _apply(self, batch: dict[str, Any], seeds: Array) -> Any:
        """The caller's own error is raised as it is, so its traceback ends in their code."""
        rows = batch["index"]
        try:
            result = self.function(batch, seeds)
        except Exception as error:
            error.add_note(f"cellfeed: Map({self.name}) raised this for the batch of rows {short(rows.tolist())}")
            raise
        if result is None:
            raise Error(f"Map({self.name}) returned None; end it with `return batch`")
        return result

    def for_inference(self) -> "Map":
        return replace(self, per_cell=True)
