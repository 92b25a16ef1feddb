"""A Lightning data module whose position is saved in Lightning's own checkpoints."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from cellfeed import _checks as check
from cellfeed._batch import layouts
from cellfeed._connection import Address
from cellfeed._dataset import RemoteDataset
from cellfeed._internals import internals
from cellfeed._options import Sequential
from cellfeed._overlap import overlap
from cellfeed._sources import KeptSources, given_sources
from cellfeed_proto.errors import Error, need, short
from cellfeed_proto.findings import Finding

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
else:
    LightningDataModule = need("lightning.pytorch", "lightning", "RemoteDataModule").LightningDataModule

__all__ = ["RemoteDataModule"]
Options = Mapping[str, Any]
_ENDLESS = 2**31 - 1


class RemoteDataModule(LightningDataModule):
    """`shared` is RemoteDataset's options for every stream, and each stream's mapping overrides them.

    A stream is left out if its mapping is None. The three that are not for training default to stored order with no
    cell dropped, whatever `shared` says. `val` and `test` may share no cell with `train`, unless both sides take
    the whole dataset. When fitting resumes, each stream returns to the checkpoint's sources, with its own list.
    """

    def __init__(
        self,
        address: Address,
        dataset: str | None = None,
        *,
        train: Options | None = {},  # noqa: B006
        val: Options | None = None,
        test: Options | None = None,
        predict: Options | None = None,
        **shared: Any,
    ) -> None:
        super().__init__()
        self._address = address
        self._dataset = dataset
        self._open_streams({"train": train, "val": val, "test": test, "predict": predict}, shared)
        self._refuse_shared_cells()
        self._resumed: Mapping[str, Any] | None = None

    def _open_streams(self, streams: Mapping[str, Options | None], shared: Options) -> None:
        self._options: dict[str, Options] = {}
        for name, own in streams.items():
            if own is not None:
                if not isinstance(own, Mapping):
                    raise Error(f"{name}={short(own)} is wrong; give a mapping of options, such as {{'split': ...}}")
                whole = {} if name == "train" else {"order": Sequential(), "drop_last": False, "repeat": False}
                self._options[name] = overridden({**shared, **whole}, own)
        self.streams = {
            name: RemoteDataset(self._address, self._dataset, **options) for name, options in self._options.items()
        }
        self._refuse_other_columns()

    def _refuse_shared_cells(self) -> None:
        if "train" in self.streams:
            internals(self.streams["train"]).judge([found for name in self.streams for found in self._overlap(name)])

    def _overlap(self, name: str) -> Iterator[Finding]:
        if name in ("val", "test") and "train" in self.streams:
            or_else = ", or pass train=None if nothing is trained"
            yield from overlap(self.streams["train"], self.streams[name], f"train and {name}", or_else)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Lightning may pick a device by itself that takes only dense tensors."""
        if device.type in layouts.DENSE_ONLY:
            batch = _dense(batch)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _stream(self, name: str) -> RemoteDataset:
        if name not in self.streams:
            raise Error(f"the data module has no {name} stream; pass {name}={{}} or its options")
        internals(self.streams[name]).position.follow(self.trainer)
        return self.streams[name]

    def __repr__(self) -> str:
        streams = (f"{name}: {stream!r}" for name, stream in self.streams.items())
        return "\n".join([type(self).__name__, *streams]).replace("\n", "\n  ")

    def __str__(self) -> str:
        """Lightning's own would read every loader through."""
        return repr(self)

    def train_dataloader(self) -> Any:
        trainer: Any = self.trainer
        stream = self._stream("train")
        resumed = self._resumed
        self._resumed = None
        if internals(stream).options["repeat"]:
            return _EndlessLoader(stream)
        if not internals(stream).position.dealer.has_length:
            raise Error(
                "with no length, Lightning reads a batch ahead, and a resumed run would skip it; "
                "give the sampler a __len__, such as the steps of an epoch"
            )
        length = len(stream)
        if trainer is not None and resumed is not None and resumed["epoch"] == trainer.current_epoch:
            # Lightning counts on from the batches that the old world did. On a new world size or batch size, only
            # a length made for this one epoch lets that count end where the cells do.
            stream.set_epoch(trainer.current_epoch)
            counted = trainer.fit_loop.epoch_loop.batch_progress.current
            fitted = counted.ready + stream.steps_left
            if counted.ready and not stream.steps_left:
                # Lightning clears its count for the next epoch only if the count has reached the length.
                for name in ("ready", "started", "processed", "completed"):
                    setattr(counted, name, getattr(counted, name) + length - fitted)
            elif fitted and fitted != length:
                length = fitted
                trainer.reload_dataloaders_every_n_epochs = 1
        return _Loader(stream, length, stream.sampler if trainer is None else _TrainersEpoch(stream, trainer))

    def val_dataloader(self) -> Any:
        return self._stream("val") if "val" in self.streams else []

    def test_dataloader(self) -> Any:
        return self._stream("test")

    def predict_dataloader(self) -> Any:
        return self._stream("predict")

    def state_dict(self) -> dict[str, Any]:
        """The state of `train`, and the sources of each stream that has other ones."""
        if "train" not in self.streams:
            return {}
        kept = {name: internals(stream).sources for name, stream in self.streams.items()}
        others = {name: sources.saved() for name, sources in kept.items() if sources != kept["train"]}
        state = {"train": self.streams["train"].state_dict(), "sources": others, "rows": self._listed_rows()}
        return {key: value for key, value in state.items() if value}

    def _listed_rows(self) -> dict[str, str]:
        """A hash of the row numbers of each other stream that lists some. That of train is in its state."""
        listing = (name for name, options in self._options.items() if options.get("rows") is not None)
        return {name: self.streams[name].state_dict()["selection"] for name in listing if name != "train"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Only fitting restores the position, so a checkpoint can be tested on other data."""
        fitting = self.trainer is None or self.trainer.state.fn in (None, "fit")
        if fitting and "train" in state_dict:
            if "train" in self.streams:
                self._resume_streams(state_dict)
            self._stream("train").load_state_dict(state_dict["train"])
            self._resumed = state_dict["train"]

    def _resume_streams(self, state_dict: Mapping[str, Any]) -> None:
        streams = dict(self.streams)
        options = self._options
        self._return_to_sources(state_dict)
        if self.streams == streams:
            return
        for name, rows in self._listed_rows().items():
            if rows != state_dict.get("rows", {}).get(name):
                # These rows may be today's. Now that earlier ones are held, this is refused if that makes a difference.
                RemoteDataset(self._address, self._dataset, **options[name])
        self._refuse_other_columns()
        self._refuse_shared_cells()

    def _return_to_sources(self, state_dict: Mapping[str, Any]) -> None:
        """Makes anew each stream whose sources are not the checkpoint's."""
        for name, sources in self._earlier_sources(state_dict).items():
            if sources is not None:
                options = {**self._options[name], "sources": sources.saved()}
                self.streams[name] = RemoteDataset(self._address, self._dataset, **options)

    def _earlier_sources(self, state_dict: Mapping[str, Any]) -> dict[str, KeptSources | None]:
        """For each stream that must change, the checkpoint's sources with its own list; None if that has newer ones.

        A stream that was given a state's sources keeps them, unless those are train's, which stand for the checkpoint.
        """
        found = {}
        trained = state_dict["train"].get("sources")
        for name, options in self._options.items():
            saved = state_dict.get("sources", {}).get(name, trained)
            given = given_sources(options.get("sources"))
            if saved is None or (given.ids and not given.is_like(given_sources(trained))):
                continue
            earlier = given_sources(saved) if given.ids else given_sources(saved).selecting(given.selected)
            if earlier is None or not earlier.is_like(internals(self.streams[name]).sources):
                found[name] = earlier
        return found

    def _refuse_other_columns(self) -> None:
        """For a stream that is on the dataset as it is served now, while training has gone back."""
        if (train := self.streams.get("train")) is None:
            return
        for name, stream in self.streams.items():
            options = self._options[name]
            if (
                given_sources(options.get("sources")).ids
                or internals(stream).fingerprint == internals(train).fingerprint
            ):
                continue
            takes_all_genes = options.get("genes") is None and options.get("layer") == self._options["train"].get(
                "layer"
            )
            recoded = any(
                labels != train.categories.get(column, labels) for column, labels in stream.categories.items()
            )
            if recoded or (takes_all_genes and stream.genes != train.genes):
                raise Error(
                    f"{name} lists sources that were added since the checkpoint, so its genes or label codes would not "
                    "be those of training; give the module genes= and Labels(...), or leave them out while fitting"
                )


def overridden(shared: Options, own: Options) -> dict[str, Any]:
    """A stream's own `allow` adds to the shared one, and its list of sources selects among a shared state's."""
    options = {**shared, **own, "allow": [*check.allowed(shared.get("allow")), *check.allowed(own.get("allow"))]}
    kept = given_sources(shared.get("sources"))
    listed = given_sources(own.get("sources"))
    if kept.ids and listed.selected and not listed.ids and (both := kept.selecting(listed.selected)):
        options["sources"] = both.saved()
    return options


class _TrainersEpoch:
    """The number that Lightning gives a sampler runs ahead of its own epoch after a resume with `max_steps`."""

    def __init__(self, stream: RemoteDataset, trainer: Any) -> None:
        self._stream = stream
        self._trainer = trainer

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(self._trainer.current_epoch)


class _Loader:
    def __init__(self, stream: RemoteDataset, length: int, sampler: Any) -> None:
        self.dataset = stream
        self._length = length
        self.sampler = sampler

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def state_dict(self) -> dict[str, Any]:
        """With this and the next, Lightning knows that the loader resumes. The data module holds the state."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "position" in state:
            self.dataset.load_state_dict(state)


class _EndlessLoader(_Loader):
    """One stream across the trainer's epochs. It claims a length, since without one Lightning reads a batch ahead."""

    def __init__(self, stream: RemoteDataset) -> None:
        super().__init__(stream, _ENDLESS, None)

    def __iter__(self) -> Iterator[Any]:
        self.dataset.load_state_dict(self.dataset.state_dict())
        return iter(self.dataset)


def _dense(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _dense(inner) for name, inner in part.items()}
    return part.to_dense() if hasattr(part, "to_dense") else part
