"""Whether a model gives a packed cell what it would give that cell alone.

Two trials are made on one cell of a real batch. Changing the other cells' tokens keeps every shape, and with them every
rounding, so it shows a faint leak even in half precision. Running the cell alone shows misread positions.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers import PreTrainedModel

from cellfeed._batch.assembler import Batch
from cellfeed.integrations.transformers._loaders import InputNames
from cellfeed_proto.findings import Finding

# The largest differences that rounding explains, as shares of an output's norm.
_SAME_SHAPES = 1e-5
_OTHER_SHAPES = 1e-2
_OTHER_SHAPES_IN_HALF = 1e-1
_HALVES = (torch.float16, torch.bfloat16)
Outputs = dict[Any, torch.Tensor]


class _PackedCell(NamedTuple):
    """A cell's place in a packed batch."""

    number: int
    tokens: slice
    n_cells: int
    n_tokens: int

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None if the tensor is laid out neither by token nor by cell."""
        if tensor.shape[:2] == (1, self.n_tokens):
            return tensor[:, self.tokens]
        if tensor.shape[:1] == (self.n_tokens,):
            return tensor[self.tokens]
        return tensor[self.number : self.number + 1] if tensor.shape[:1] == (self.n_cells,) else None


class PackingTrial:
    """`prepare` moves inputs to the model's device. `mixed_precision` is whether its forward runs under autocast."""

    def __init__(self, model: Any, names: InputNames, prepare: Callable[[Any], Any], mixed_precision: bool) -> None:
        self._model = model
        self._names = names
        self._prepare = prepare
        self._in_half = mixed_precision or any(weights.dtype in _HALVES for weights in model.parameters())
        # How many tokens share an expert changes its shapes, and so the roundings.
        self._has_experts = any("expert" in name for name, _ in model.named_parameters())

    def findings(self, batches: Iterable[Batch], device: torch.device) -> list[Finding]:
        """Tries the first batch that has two cells with tokens. Random states and the model's mode are left alone."""
        with _same_random_states(device), _in_eval_mode(self._model), torch.no_grad():
            for batch in batches:
                if (cell := _second_cell(batch)) is not None:
                    fault = self._fault(batch, cell)
                    remedy = (
                        "pass padding='longest' to the tokeniser, with Shuffle(bucket_by=...) to keep padding short"
                    )
                    return [Finding("unlike_model", f"{type(self._model).__name__} {fault}", remedy)] if fault else []
        return []

    def _fault(self, batch: Batch, cell: _PackedCell) -> str | None:
        inputs = self._names.inputs(batch)
        alone = self._alone(batch, cell)
        try:
            packed, pools_all = self._watch(inputs, cell)
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            # If it fails on one cell too, packing is not the cause. A subclass's loss may call it in another way.
            return f"takes one cell, but fails on packed cells ({error})" if alone is not None else None
        if pools_all:
            return "gives one result for a whole row of packed cells, and not one for each"
        noise = 3 * _gap(packed, self._watch(inputs, cell)[0])  # A model may draw at random even to evaluate.
        rounding = _OTHER_SHAPES_IN_HALF if self._in_half else _OTHER_SHAPES
        among_others = self._watch(self._names.inputs(_with_other_neighbours(batch, cell)), cell)[0]
        if _gap(packed, among_others) > noise + (rounding if self._has_experts else _SAME_SHAPES):
            return "lets packed cells attend to each other: a cell's outputs change with its neighbours' tokens"
        if (gap := _gap(packed, alone or {})) > noise + rounding:
            return f"gives a packed cell other outputs than the same cell alone, by {gap:.0%}"
        return None

    def _watch(self, inputs: Mapping[str, Any], cell: _PackedCell) -> tuple[Outputs, bool]:
        """The cell's part of each output, and whether the first output has a single row for all the cells."""
        own, inner = self._run(inputs)
        parts = {key: cell.part_of(tensor) for key, tensor in {**own, **inner}.items()}
        first = next(iter(own), None)
        pools_all = first is not None and parts[first] is None and own[first].ndim > 1 and len(own[first]) == 1
        return {key: part.clone() for key, part in parts.items() if part is not None}, pools_all

    def _alone(self, batch: Batch, cell: _PackedCell) -> Outputs | None:
        """As a padded batch would give it, unless the model is written for packed ones. None if it cannot be run."""
        if "controls" in batch and "controls" in self._names.inputs(batch):
            return None  # They are packed by lengths of their own.

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if (part := cell.part_of(tensor)) is None else part

        length = cell.tokens.stop - cell.tokens.start
        try:
            one = {**recursively_apply(cut, batch), "cu_seqlens": batch["cu_seqlens"].new_tensor([0, length])}
            inputs = self._names.inputs(one)
            if "cu_seqlens" not in self._names.named and self._names.named & {"attention_mask", "mask"}:
                inputs.pop("position_ids", None)
                inputs["mask" if "mask" in self._names.named else "attention_mask"] = torch.ones(
                    1, length, dtype=torch.bool
                )
            own, inner = self._run(inputs)
        except Exception:
            return None
        return {**own, **inner}

    def _run(self, inputs: Mapping[str, Any]) -> tuple[Outputs, Outputs]:
        """The model's outputs, and the hidden states of the Transformers models inside it, which a loss would hide."""
        inner: Outputs = {}

        def keep(name: str, module: Any, arguments: Any, output: Any) -> None:
            if (states := getattr(output, "last_hidden_state", None)) is not None:
                inner.setdefault(name, states)

        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if name and isinstance(module, PreTrainedModel):
                    hooks.enter_context(module.register_forward_hook(partial(keep, name)))
            output = self._model(**self._prepare(inputs))
        return dict(_float_arrays(output)), inner


def _float_arrays(output: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, torch.Tensor]]:
    if isinstance(output, Mapping | list | tuple):
        for key, part in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from _float_arrays(part, (*path, key))
    elif isinstance(output, torch.Tensor) and output.is_floating_point() and output.ndim:
        yield path, output


def _second_cell(batch: Batch) -> _PackedCell | None:
    """The second that has tokens, since a causal model's first cell sees no other."""
    starts = batch["cu_seqlens"].tolist() if "cu_seqlens" in batch else []
    filled = np.flatnonzero(np.diff(starts)).tolist()
    if len(filled) < 2:
        return None
    number = filled[1]
    return _PackedCell(number, slice(starts[number], starts[number + 1]), len(starts) - 1, starts[-1])


def _with_other_neighbours(batch: Batch, cell: _PackedCell) -> Batch:
    """Every token of the other cells becomes this cell's last."""
    changed = dict(batch)
    for name in batch.keys() & {"gene_ids", "input_ids", "values"}:
        if batch[name].numel() == cell.n_tokens:
            own = batch[name].flatten()[cell.tokens]
            tokens = own[-1].repeat(cell.n_tokens)
            tokens[cell.tokens] = own
            changed[name] = tokens.reshape(batch[name].shape)
    return changed


def _gap(one: Outputs, other: Outputs) -> float:
    gaps = [0.0]
    for key, tensor in one.items():
        if key in other and other[key].shape == tensor.shape:
            mine, theirs = (part.float().nan_to_num(0, 0, 0) for part in (tensor, other[key]))
            gaps.append(float((mine - theirs).norm() / mine.norm().clamp_min(1e-12)))
    return max(gaps)


@contextmanager
def _same_random_states(device: torch.device) -> Iterator[None]:
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
