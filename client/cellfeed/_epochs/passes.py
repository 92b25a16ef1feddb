"""One pass over a dataset."""

import inspect
import sys
import traceback
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from cellfeed._batch.producer import BatchProducer
from cellfeed._epochs.meeting import Meeting
from cellfeed._epochs.position import EpochPosition, Pass
from cellfeed._epochs.sampler import SamplerDealer
from cellfeed._process import worker_info
from cellfeed._transport.stats import Stats
from cellfeed_proto.errors import Error

_PREPARED_LOADERS = ("DataLoaderShard.", "DataLoaderDispatcher.", "IterableDatasetShard.")


class PassIterator:
    """Opens nothing and moves nothing before its first `next`. Dropping it ends the pass."""

    def __init__(self, position: EpochPosition, number: int, batches: Generator[Any, None, None]) -> None:
        self._position = position
        self._number = number
        self._batches = batches

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, Any]:
        """For StatefulDataLoader. Until this pass begins, the dataset's own state is still that of the pass before."""
        waiting = inspect.getgeneratorstate(self._batches) == inspect.GEN_CREATED and worker_info() is None
        return {"start": self._position.upcoming(self._number) if waiting else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """That loader starts the next epoch by itself, so a pass saved after its last batch must come back empty."""
        if worker_info() is None:
            self._position.resume_pass(self._number, state["start"])


def pass_batches(
    producer: BatchProducer, position: EpochPosition, meeting: Meeting, current: Pass, stats: Stats
) -> Generator[Any, None, None]:
    """This process's batches of a pass that has begun. The position moves just before each is yielded."""
    if isinstance(dealer := position.dealer, SamplerDealer):
        lists = dealer.lists(position, current)
        note = partial(position.marks.note, current.number, current.ahead)
        batches = producer.listed(current.epoch, lists, current.trainer, stats, note)
    else:
        batches = producer.batches(
            current.epoch, current.deal, current.trainer.rank, current.steps, current.trainer, stats
        )

    def take(step: int) -> Any:
        batch = next(batches)
        stats.reached = position.advance(current, step)
        if step == current.steps[-1]:
            batches.close()  # A trainer that knows the length never asks again.
        meeting.attend(position, current, step)
        return batch

    with closing(batches):
        try:
            for step in current.steps:
                yield take(step)
        except StopIteration:
            position.run_out(current)
    meeting.leave(position, current)


class EpochSampler:
    """Stands where Lightning expects a sampler, to be told the epoch."""

    def __init__(self, position: EpochPosition, repeat: bool) -> None:
        self._position = position
        self._repeat = repeat

    def set_epoch(self, epoch: int) -> None:
        """An endless stream crosses several epochs inside one of the trainer's, so it keeps its own count."""
        if not self._repeat:
            self._position.set_epoch(epoch)


def refuse_batching_loader() -> None:
    """Raises if a DataLoader that batches is asking for the iterator. It does not say so, so this has to look."""
    frame = sys._getframe(2)
    # Reading a frame's locals keeps them all alive, so only a fetcher's are read.
    if frame.f_code.co_name != "__init__" or "auto_collation" not in frame.f_code.co_varnames:
        return
    if (
        frame.f_locals["auto_collation"]
        and getattr(frame.f_locals.get("collate_fn"), "__name__", "") == "default_collate"
    ):
        raise Error("this DataLoader would batch the batches again; create it with batch_size=None")


def refuse_prepared_loader(position: EpochPosition) -> None:
    """Raises if a loader from `accelerator.prepare` is calling, unless it is one process that has resumed nothing."""
    if "accelerate.data_loader" not in sys.modules:
        return
    stack = traceback.walk_stack(sys._getframe())
    callers = {(frame.f_globals.get("__name__"), frame.f_code.co_qualname) for frame, _ in stack}
    if not any(module == "accelerate.data_loader" and name.startswith(_PREPARED_LOADERS) for module, name in callers):
        return
    if any(module == "transformers.trainer" for module, _ in callers):
        raise Error(
            "Hugging Face's Trainer would batch and shard this dataset again, and resume it at the wrong place; "
            "use cellfeed.integrations.transformers.Trainer, and give it the RemoteDataset itself"
        )
    remedy = "prepare only the model and optimizer, and iterate the RemoteDataset itself"
    if position.rank()[1] > 1 or sys.modules["accelerate"].PartialState().num_processes > 1:
        raise Error(f"a loader from accelerator.prepare would shard this dataset again, and lose cells; {remedy}")
    if position.is_loaded():
        raise Error(f"a loader from accelerator.prepare would not go on from the loaded state; {remedy}")
