"""Hugging Face's Trainer, for datasets that batch, shard and resume by themselves."""

import json
from collections.abc import Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellfeed._dataset import RemoteDataset
from cellfeed._internals import internals
from cellfeed._overlap import overlap
from cellfeed_proto.errors import Error, need

if TYPE_CHECKING:
    import transformers
else:
    transformers = need("transformers", "transformers", "the Hugging Face Trainer")
    need("accelerate", "transformers", "the Hugging Face Trainer")

from cellfeed.integrations.transformers._loaders import EvaluationLoader, InputNames, TrainingLoader
from cellfeed.integrations.transformers._packing import PackingTrial

__all__ = ["Trainer"]
_STATE_FILE = "cellfeed_state.json"
_PROVENANCE_FILE = "cellfeed_provenance.json"
_BATCHES_TRIED = 8  # For one that has two cells with tokens.
_SKIP_THE_POSITION = "or set ignore_data_skip=True to go on from the start of an epoch"


class Predictions(transformers.trainer_utils.PredictionOutput):
    """It unpacks as the stock one does. `index` has the row of each prediction's cell."""

    index: Any


class Trainer(transformers.Trainer):
    """Takes the stock Trainer's arguments. Any dataset that is not a RemoteDataset is loaded as usual.

    It refuses an `eval_dataset` that shares cells with `train_dataset`, and a model that mixes packed cells.
    """

    gather_function: Any
    _train_batch_size: int
    _training: TrainingLoader | None = None
    _evaluating: EvaluationLoader | None = None
    _evaluated_rows: Any = None
    _packs_rightly: tuple[tuple[Any, RemoteDataset], ...] = ()  # Each model and dataset that passed the trial.

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, RemoteDataset):
            return super().get_train_dataloader()
        self._check(self.train_dataset)
        # The Trainer's logs and rates count with this.
        self._train_batch_size = internals(self.train_dataset).options["batch_size"] or self._train_batch_size
        return TrainingLoader(self.train_dataset, self._input_names(), self.args)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """A run begins here, with this loader. A callback may ask for others."""
        self._refuse_overlap()
        self._training = dataloader if isinstance(dataloader, TrainingLoader) else None
        if self._training is not None:
            self._training.rewind()
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        """Only after this is the model on its device, and in its precision."""
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        for dataset in (self.train_dataset, *self._eval_streams().values()):
            if isinstance(dataset, RemoteDataset):
                self._try_packing(dataset)
        return prepared

    def evaluate(self, eval_dataset: Any = None, *others: Any, **options: Any) -> Any:
        """A dataset that is passed here may hold training cells."""
        if eval_dataset is None and not self.is_in_train:
            self._refuse_overlap()
        return super().evaluate(eval_dataset, *others, **options)

    def predict(self, test_dataset: Any, *others: Any, **options: Any) -> Any:
        output = super().predict(test_dataset, *others, **options)
        if isinstance(test_dataset, RemoteDataset):
            output = Predictions(*output)
            output.index = self._evaluated_rows
        return output

    def save_model(self, output_dir: str | None = None, *others: Any, **options: Any) -> None:
        """With the provenance of `train_dataset`, also in each checkpoint."""
        if isinstance(self.train_dataset, RemoteDataset) and self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _PROVENANCE_FILE).write_text(json.dumps(self.train_dataset.provenance()))
        super().save_model(output_dir, *others, **options)

    def _eval_streams(self) -> dict[str, RemoteDataset]:
        named = {"eval_dataset": self.eval_dataset}
        if isinstance(self.eval_dataset, Mapping):
            named = {f"eval_dataset[{name!r}]": dataset for name, dataset in self.eval_dataset.items()}
        return {name: dataset for name, dataset in named.items() if isinstance(dataset, RemoteDataset)}

    def _refuse_overlap(self) -> None:
        if isinstance(train := self.train_dataset, RemoteDataset):
            found = (overlap(train, other, f"train_dataset and {name}") for name, other in self._eval_streams().items())
            internals(train).judge(chain.from_iterable(found))

    def _try_packing(self, dataset: RemoteDataset) -> None:
        packs = any(getattr(step, "padding", None) == "packed" for step in internals(dataset).options["preprocess"])
        if not packs or "unlike_model" in internals(dataset).allowed or (self.model, dataset) in self._packs_rightly:
            return
        mixed_precision = self.accelerator.mixed_precision != "no"
        trial = PackingTrial(self.model, self._input_names(), self._prepare_inputs, mixed_precision)
        with closing(internals(dataset).first_batches(_BATCHES_TRIED)) as batches:
            internals(dataset).judge(trial.findings(batches, self.args.device))
        self._packs_rightly = (*(pair for pair in self._packs_rightly if pair[0] is self.model), (self.model, dataset))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if not isinstance(dataset, RemoteDataset):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, RemoteDataset):
            return super().get_test_dataloader(test_dataset)
        self._check(test_dataset)
        return EvaluationLoader(test_dataset, self._input_names(), self.args, self.accelerator)

    def _check(self, dataset: RemoteDataset) -> None:
        name = internals(dataset).name
        rank, world, _ = internals(dataset).position.rank()
        if (rank, world) != (self.args.process_index, self.args.world_size):
            raise Error(
                f"dataset {name!r} is rank {rank} of {world}, but the Trainer is rank "
                f"{self.args.process_index} of {self.args.world_size}; leave out rank= and world_size=, and set "
                "use_cpu=True to train on several processes without a GPU"
            )
        if (layout := internals(dataset).options["layout"]) in ("scipy", "numpy"):
            raise Error(f"dataset {name!r} has layout={layout!r}, which gives no tensors; use layout='dense'")
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise Error("this Trainer gives each process its own cells; train without tensor or sequence parallelism")
        collator = self.data_collator
        if collator is not transformers.default_data_collator and not isinstance(
            collator, transformers.DataCollatorWithPadding
        ):
            raise Error(
                "a RemoteDataset yields whole batches, so data_collator would not be called; "
                "mask with cellfeed.Mask, and change batches with the dataset's transform="
            )

    def _input_names(self) -> InputNames:
        self._set_signature_columns_if_needed()
        named = frozenset(self._signature_columns)
        labels = frozenset(("labels", *self.label_names))
        return InputNames(named, self.args.remove_unused_columns, self._loss_shifts_labels, labels)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._training is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(self._training.state_dict()))
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        epoch, batches_done = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if self._training is not None and resume_from_checkpoint is not None and not self.args.ignore_data_skip:
            _resume(self._training, Path(resume_from_checkpoint, _STATE_FILE), epoch, batches_done)
        return epoch, batches_done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The dataset stands at its saved position, so no batch is read to be skipped."""
        return dataloader if dataloader is self._training else super().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(*arguments)
        before: Any = self.gather_function, self.args.average_tokens_across_devices
        # Each rank's loss must be the mean of its own batch, for the loader to weigh.
        self._evaluating = dataloader
        self.gather_function = dataloader.gather
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self._evaluating = None
            self.gather_function, self.args.average_tokens_across_devices = before
        if (loss := dataloader.mean_loss()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        outputs = output.predictions, output.label_ids, dataloader.rows()
        predictions, labels, self._evaluated_rows = dataloader.in_cell_order(outputs)
        return output._replace(predictions=predictions, label_ids=labels)

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        if self._evaluating is not None:
            self._try_packing(self._evaluating.given)  # The loop prepares the model just before its first step.
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if self._evaluating is None:
            return loss, logits, labels
        if loss is not None:
            targets = inputs.get("labels")
            if targets is not None and self._loss_shifts_labels:
                targets = targets[..., 1:]  # A causal model does not predict the first token.
            self._evaluating.add_loss(loss, targets)
        return None, *self._evaluating.by_cell((logits, labels))


def _resume(loader: TrainingLoader, file: Path, epoch: int, batches_done: int) -> None:
    """The Trainer works out its own place from the count of updates, so the saved position must agree with it."""
    if not file.exists():
        raise Error(f"{file.parent} has no {file.name}; resume a checkpoint of this Trainer, {_SKIP_THE_POSITION}")
    loader.load_state_dict(json.loads(file.read_text()))
    if not loader.stands_at(epoch, batches_done):
        raise Error(
            f"{file.parent} was saved with another number of cells in an update, so cells would be lost or repeated; "
            f"keep batch_size * processes * gradient_accumulation_steps as it was, {_SKIP_THE_POSITION}"
        )
