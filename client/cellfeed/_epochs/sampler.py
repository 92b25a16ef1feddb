"""A caller's own sampler, dealt to ranks and workers. A position counts its batches, and not cells.

Every process draws all of the batches and keeps its own, so the server needs no cursor. A running hash of what was
drawn shows whether ranks, workers and a resumed run really draw the same.
"""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np

from cellfeed._batch.producer import Listed
from cellfeed._deal import Deal, Dealer
from cellfeed._epochs.marks import Mark
from cellfeed._epochs.position import EpochPosition, Pass
from cellfeed._options import Batches
from cellfeed._process import worker_info
from cellfeed._query import listed_rows
from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest

_END = limits.EPOCH_LENGTH  # The position after an epoch's last batch, however many it had.
_UNEQUAL = "pass drop_last=True to leave the last ones out, or allow_empty=True to give some ranks an empty batch"
_WORKERS_DIFFER = Finding(
    "changed_sampler",
    "the DataLoader's workers have copies of the sampler that give other batches",
    "seed it and give it a set_epoch, or use no workers",
)


class _SamplerDeal(Deal):
    def position_after(self, steps: int) -> int:
        return _END if steps >= self.steps else self.start + steps * self.world


@dataclass(frozen=True)
class SamplerDealer(Dealer):
    order: Batches
    _passes: list[int] = field(default_factory=list)  # One for each that this copy of the sampler has been through.

    @classmethod
    def of(cls, order: Batches, drop_last: bool, allow_empty: bool) -> "SamplerDealer":
        return cls("", _END, 1, 1, drop_last, False, allow_empty, order)

    def on(self, name: str, length: int) -> "SamplerDealer":
        return SamplerDealer(name, _END, 1, 1, self.drop_last, False, self.allow_empty, self.order)

    @property
    def _batches(self) -> int | None:
        """In an epoch, if the sampler says."""
        try:
            return len(self.order.sampler)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    @property
    def has_length(self) -> bool:
        return self._batches is not None

    def set_epoch(self, epoch: int) -> None:
        """torch's BatchSampler does not pass it on to the sampler inside."""
        sampler = self.order.sampler
        if tell := getattr(sampler, "set_epoch", None) or getattr(getattr(sampler, "sampler", None), "set_epoch", None):
            tell(epoch)

    def deal(self, start: int, world_size: int) -> Deal:
        world = 1 if self.order.sharded else world_size
        if (batches := self._batches) is not None:
            return _SamplerDeal(batches, min(start, batches), 1, world, drop_last=self.drop_last)
        if self.order.sharded and world_size > 1:
            raise Error(
                f"dataset {self.name!r}: a sharded sampler with no length may end on one rank before another; "
                "give it a __len__ that is the same on every rank"
            )
        return _SamplerDeal(_END, start, 1, world, drop_last=True)

    def validate(self, deal: Deal) -> None:
        if deal.has_empty_batch and not self.allow_empty:
            raise self._unequal(deal.length - deal.start, deal.world)
        self.require_a_batch(deal)

    def _unequal(self, batches: int, world: int) -> Error:
        return Error(
            f"dataset {self.name!r}: the sampler's {batches:,} batches cannot give each of {world} ranks the same "
            f"number; {_UNEQUAL}"
        )

    def require_a_batch(self, deal: Deal) -> None:
        if not deal.steps and not deal.start:
            raise self._no_batch(deal.world)

    def _no_batch(self, world: int) -> Error:
        ranks = f" for each of {world} ranks" if world > 1 else ""
        return Error(
            f"dataset {self.name!r}: the sampler gives no batch{ranks}; a generator is used up by one pass, so for "
            "more epochs give an object whose __iter__ starts anew"
        )

    def lists(self, position: EpochPosition, current: Pass) -> Iterator[Listed]:
        """This process's batches. The sampler is asked for a step's batches when that step is asked for."""
        deal = current.deal
        trainer = current.trainer
        shard = [trainer.rank, trainer.world_size] if self.order.sharded else None
        drawing = _Drawing(self._iterator(position, current), trainer.rank * _END if shard else 0)
        position.judge(list(drawing.skip(deal.start, position.marks.loaded(current.epoch), shard)))
        for step in count():
            group = drawing.take(deal.world)
            mark = {"epoch": current.epoch, "batches": drawing.count, "hash": drawing.hash, "shard": shard}
            if step == 0:
                for_ranks = str(deal.length) if shard else f"{deal.length} {drawing.hash}"
                if not position.marks.agrees_on(current.number, mark, for_ranks):
                    position.judge([_WORKERS_DIFFER])
            if self.has_length and step in current.steps[-1:]:
                self._finish(drawing, deal)
            if not group or (len(group) < deal.world and self.drop_last):
                if not step and not deal.start:
                    raise self._no_batch(deal.world)
                return self._finish(drawing, deal)
            if len(group) < deal.world and not self.allow_empty:
                self._finish(drawing, deal)
                raise self._unequal(drawing.count - deal.start, deal.world)
            if step in current.steps:
                mine = 0 if shard else trainer.rank
                yield (group[mine] if mine < len(group) else Listed(np.empty(0, np.int64), 0))._replace(mark=mark)
                if step == current.steps[-1]:
                    return None
        return None

    def _finish(self, drawing: "_Drawing", deal: Deal) -> None:
        """It is asked to its end, as a sampler may count its epochs there."""
        if deal.length == _END:
            return
        while drawing.count <= deal.length and drawing.take(1):
            pass
        if drawing.count != deal.length:
            found = "more" if drawing.count > deal.length else f"{drawing.count:,}"
            raise Error(
                f"dataset {self.name!r}: the sampler's length is {deal.length:,}, but it gives {found} batches; "
                "correct its __len__, or remove it"
            )

    def _iterator(self, position: EpochPosition, current: Pass) -> Iterator[Any]:
        if (info := worker_info()) is None:
            return self._caught_up(position, current, 0)
        generators = _SharedGenerators(digest(repr((info.seed - info.id, current.number))))
        with generators.in_use():
            self.set_epoch(current.epoch)  # It may seed those.
            batches = self._caught_up(position, current, current.number - 1 - len(self._passes))
        return generators.drawn_from(batches)

    def _caught_up(self, position: EpochPosition, current: Pass, missed: int) -> Iterator[Any]:
        """A sampler with no `set_epoch` is run through the passes that it missed, as a worker's copy or on resuming."""
        sampler = self.order.sampler
        is_new = not self._passes
        self._passes.extend([current.number] * (missed + 1))
        if isinstance(sampler, Iterator):
            return iter(()) if missed else sampler
        batches = iter(sampler)
        if isinstance(sampler, Sequence | np.ndarray) or hasattr(sampler, "set_epoch"):
            return batches
        if is_new and (first := list(islice(batches, 1))):
            batches = chain(first, batches)
            opening = digest(listed_rows("the sampler's batch 0", first[0]))
            if position.marks.opening(None if current.epoch else opening) == opening:
                missed = current.epoch
        for _ in range(missed):
            for _ in islice(batches, None if self.has_length else 1):
                pass
            batches = iter(sampler)
        return batches


class _Drawing:
    def __init__(self, batches: Iterator[Any], first_position: int) -> None:
        self._batches = batches
        self._position = first_position
        self.count = 0
        self.hash = ""

    def take(self, most: int) -> list[Listed]:
        found = []
        for batch in islice(self._batches, most):
            rows = listed_rows(f"the sampler's batch {self.count:,}", batch)
            found.append(Listed(rows, self._position))
            self._position += len(rows)
            self.count += 1
            self.hash = digest(self.hash, rows)
        return found

    def skip(self, batches: int, saved: Mark | None, shard: list[int] | None) -> Iterator[Finding]:
        """Draws what a resumed pass has had already, and compares it with the mark of its state."""
        remedy = "seed it and give it a set_epoch, or restore its own state first"
        if saved is not None and batches:
            if shard and saved["shard"] and saved["shard"][1] != shard[1]:
                cause = f"the state is of a sampler that was sharded over {saved['shard'][1]} ranks, not {shard[1]}"
                yield Finding("changed_sampler", cause, "resume on as many ranks, or start an epoch with set_epoch")
            while self.count < min(saved["batches"], batches) and self.take(1):
                pass
            if saved["shard"] == shard and saved["hash"] != self.hash:
                cause = f"the sampler's first {saved['batches']:,} batches are not those of the saved state"
                yield Finding("changed_sampler", cause, remedy)
        while self.count < batches and self.take(1):
            pass
        if self.count < batches:
            yield Finding("changed_sampler", f"the sampler ends before the state's batch {batches:,}", remedy)


class _SharedGenerators:
    """A DataLoader seeds its workers' global generators apart. A sampler that draws from those gets these instead."""

    def __init__(self, name: str) -> None:
        seed = int(name[:8], 16)
        torch = sys.modules["torch"]
        self._states: list[Any] = [
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        ]

    def _swap(self) -> None:
        torch = sys.modules["torch"]
        theirs = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])
        self._states = theirs

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def drawn_from(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.in_use():
                found = list(islice(batches, 1))
            if not found:
                return
            yield found[0]
