"""What the loop that asks for a pass is doing. DataLoader and Lightning do not say, so this reads the stack."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
USUAL_PREFETCH = 2  # DataLoader's default.


class Fit(NamedTuple):
    """Where Lightning's training loop stands."""

    name: str  # Of one trainer's run.
    epoch: int
    resumed: bool
    batches_done: int  # Of that epoch, before it was resumed.
    reads_ahead: bool
    miscounts: bool  # It resumed between epochs, but has kept its count of the last one's batches.
    starts_epoch: bool  # False when it only cycles a shorter loader.


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _lightning_module(frame: FrameType) -> str:
    module = frame.f_globals.get("__name__") or ""
    return next((module.removeprefix(package) for package in _LIGHTNING if module.startswith(package)), "")


def running_trainer() -> Any:
    """The Lightning trainer whose loop called this, or None."""
    for frame in _frames():
        if frame.f_code.co_name == "_run" and _lightning_module(frame) == "trainer.trainer":
            return frame.f_locals["self"]
    return None


def running_fit() -> Fit | None:
    """None unless Lightning is fetching a training batch. A hook may read other data, which is its own affair."""
    if (trainer := running_trainer()) is None or not trainer.training:
        return None
    calls = {(_lightning_module(frame), frame.f_code.co_name) for frame in _frames()}
    modules = {module for module, _ in calls}
    if "loops.fetchers" not in modules or "loops.evaluation_loop" in modules:
        return None
    loop = trainer.fit_loop
    epochs = loop.epoch_progress.current
    batches = loop.epoch_loop.batch_progress
    between_epochs = epochs.processed == epochs.started and batches.is_last_batch
    return Fit(
        name=f"{id(trainer)} {trainer.ckpt_path}",
        epoch=epochs.processed,
        resumed=trainer.ckpt_path is not None,
        batches_done=batches.current.ready if loop.restarting and not between_epochs else 0,
        reads_ahead=loop._data_fetcher.length is None,
        miscounts=loop.restarting and between_epochs,
        starts_epoch=("loops.fetchers", "__iter__") in calls,
    )


def starting_loader() -> dict[str, Any]:
    """The attributes of the DataLoader iterator that is now starting its workers, if any. They outlive it."""
    for frame in _frames():
        if frame.f_code.co_qualname.endswith("DataLoaderIter.__init__"):
            return vars(frame.f_locals["self"])
    return {}
