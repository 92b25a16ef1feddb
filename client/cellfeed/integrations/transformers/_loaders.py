"""What the Hugging Face Trainer iterates in place of a DataLoader that Accelerate has prepared."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from cellfeed._batch.assembler import Batch
from cellfeed._dataset import RemoteDataset, with_own_position
from cellfeed._internals import internals
from cellfeed._options import Sequential
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array

_IGNORED = -100  # Hugging Face's label for no label, and its padding of outputs.
_UNLABELLED = -1  # cellfeed's.
_THEIR_NAMES = {"gene_ids": "input_ids", "mask": "attention_mask"}
_PER_TOKEN = ("gene_ids", "values", "position_ids", "labels", "input_ids")


class InputNames(NamedTuple):
    """The arguments that a model names, whether it is given no others, and whether it predicts the next token."""

    named: frozenset[str]
    only_named: bool
    causal: bool
    labels: frozenset[str]  # The arguments that its loss compares with.

    def inputs(self, batch: Batch) -> dict[str, Any]:
        if "cu_seqlens" in batch:
            batch = self._as_one_row(batch)
        inputs = {name if name in self.named else _THEIR_NAMES.get(name, name): part for name, part in batch.items()}
        for name in self.labels & inputs.keys():
            if torch.is_tensor(codes := inputs[name]) and codes.dtype == torch.int64:
                inputs[name] = codes.masked_fill(codes == _UNLABELLED, _IGNORED)
        return {name: part for name, part in inputs.items() if name in self.named or not self.only_named}

    def _as_one_row(self, batch: Batch) -> Batch:
        """Models find the ends of packed cells from `position_ids`, and only if they get no attention mask."""
        if self.only_named and not self.named & {"position_ids", "cu_seqlens"}:
            raise Error("the model takes no position_ids, so packed cells would be read as one; use padding='longest'")
        row = dict(batch)
        n_tokens = int(batch["cu_seqlens"][-1])
        for name in _PER_TOKEN:
            if name in batch and batch[name].shape[:1] == (n_tokens,):  # Labels may be by cell instead.
                row[name] = batch[name][None]
        if self.causal and "labels" in row and row["labels"].shape == (1, n_tokens):
            # Or each cell's first token would be predicted from the cell before it.
            row["labels"] = row["labels"].masked_fill(row["position_ids"] == 0, _IGNORED)
        return row


class _TrainerLoader:
    def __init__(self, stream: RemoteDataset, names: InputNames, args: Any) -> None:
        self._stream = stream
        self._names = names
        self.dataset = range(internals(stream).epoch_cells)  # The Trainer takes its length for the number of examples.
        self._batches: Iterable[Batch] = stream
        if args.dataloader_num_workers:
            self._batches = DataLoader(
                stream,
                batch_size=None,
                num_workers=args.dataloader_num_workers,
                prefetch_factor=args.dataloader_prefetch_factor,
                persistent_workers=args.dataloader_persistent_workers,
                multiprocessing_context=args.dataloader_multiprocessing_context,
                pin_memory=args.dataloader_pin_memory,
                # A draw from the global generator would shift a resumed run's dropout.
                generator=torch.Generator().manual_seed(args.seed + args.process_index),
            )

    def __len__(self) -> int:
        return len(self._stream)

    def rewind(self) -> None:
        internals(self._stream).position.rewind()


class TrainingLoader(_TrainerLoader):
    _steps_done = 0

    def set_epoch(self, epoch: int) -> None:
        """An endless stream crosses its own epochs inside the Trainer's first."""
        if not internals(self._stream).options["repeat"]:
            self._stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._steps_done = 0
        for batch in self._batches:
            self._steps_done += 1
            yield self._names.inputs(batch)

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict(self._steps_done)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    def stands_at(self, epoch: int, batches_done: int) -> bool:
        """Whether the next pass is the rest of this epoch after so many batches."""
        if not internals(self._stream).position.dealer.has_length:
            return True
        return (internals(self._stream).position.upcoming()[0], self._stream.steps_left) == (
            epoch,
            len(self) - batches_done,
        )


class EvaluationLoader(_TrainerLoader, DataLoaderStateMixin):
    """One pass over epoch 0, with the same masks each time. It joins the ranks' batches, which differ in size."""

    def __init__(self, stream: RemoteDataset, names: InputNames, args: Any, accelerator: Any) -> None:
        _check_for_evaluation(stream, args)
        self.given = stream
        stream = with_own_position(stream)  # The same dataset may be in the middle of a training epoch.
        super().__init__(stream, names, args)
        self._accelerator = accelerator
        self.gradient_state = accelerator.gradient_state
        self._sorts = args.eval_do_concat_batches and not isinstance(internals(stream).options["order"], Sequential)
        self._batch: Batch = {}
        self._sizes: list[int] = []  # Of every rank's batch in this step.
        self._rows: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []  # Each batch's total loss and weight.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.rewind()
        self._rows = []
        self._losses = []
        steps = len(self)
        self.begin()
        try:
            for step, batch in enumerate(self._batches, 1):
                self._note(batch)
                self.end_of_dataloader = step == steps  # It tells batch_eval_metrics when to finish.
                yield self._names.inputs(batch)
        finally:
            self.end()

    def _note(self, batch: Batch) -> None:
        if "index" not in batch:
            raise Error("the batch has no 'index', which evaluation needs to count cells; keep it in transform=")
        rows = batch["index"].to(self._accelerator.device)
        self._batch = batch
        self._sizes = self._accelerator.gather(rows.new_tensor([len(rows)])).tolist()
        self._rows.append(self.gather(rows).cpu())

    def gather(self, outputs: Any) -> Any:
        """This step's outputs of all ranks, in rank order, which is the order of the stream."""
        return recursively_apply(self._gather_tensor, outputs)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        cells = len(self._batch["index"])
        if tensor.shape[:1] != (cells,):
            raise Error(
                f"an output has shape {tuple(tensor.shape)}, not a row for each of {cells} cells; "
                "leave it out with ignore_keys=, or use padding='longest'"
            )
        gathered = self._accelerator.gather(self._accelerator.pad_across_processes(tensor, dim=0))
        parts = gathered.split(max(self._sizes))
        return torch.cat([part[:size] for part, size in zip(parts, self._sizes, strict=True)])

    def by_cell(self, outputs: Any) -> Any:
        """Gives each packed cell a padded row of its own."""
        if "cu_seqlens" not in self._batch:
            return outputs
        lengths = self._batch["cu_seqlens"].diff().tolist()

        def unpack(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[:2] != (1, sum(lengths)):
                return tensor
            return pad_sequence(list(tensor[0].split(lengths)), batch_first=True, padding_value=_IGNORED)

        return recursively_apply(unpack, outputs)

    def add_loss(self, mean: torch.Tensor, labels: torch.Tensor | None) -> None:
        """A batch weighs as much as it has labels, or else cells. With no label its mean is NaN, and is left out."""
        weight = len(self._batch["index"]) if labels is None else int(labels.ne(_IGNORED).sum())
        self._losses.append(torch.tensor([mean.item() * weight if weight else 0.0, weight], dtype=torch.float64))

    def mean_loss(self) -> float | None:
        if not self._losses:
            return None
        mine = torch.stack(self._losses).sum(0).float().to(self._accelerator.device)
        total, weight = self._accelerator.reduce(mine, "sum")
        return (total / weight).item()

    def rows(self) -> Array:
        """Of all ranks' cells, in the order of the stream."""
        return torch.cat(self._rows).numpy()

    def in_cell_order(self, outputs: Any) -> Any:
        """By row number. A sequential stream keeps its order, which may be that of `rows=`."""
        if not self._sorts:
            return outputs
        order = self.rows().argsort(kind="stable")

        def sort(array: Array) -> Array:
            return array[order]

        return recursively_apply(sort, outputs, test_type=lambda output: hasattr(output, "shape"))


def _check_for_evaluation(stream: RemoteDataset, args: Any) -> None:
    for option in ("repeat", "drop_last"):
        if internals(stream).options[option]:
            name = internals(stream).name
            raise Error(f"dataset {name!r} has {option}=True, but evaluation needs every cell once; remove it")
    if "loss" in args.include_for_metrics:
        raise Error("a batch's loss is not that of its cells; remove 'loss' from include_for_metrics")
