"""Where a dataset stands: which epoch its next pass is, and how far the current one has come.

The rules, from docs/training.md: a pass begins at its first `next`, and the pass after it is the next epoch unless
`set_epoch` or a loaded state says otherwise. All workers of one DataLoader pass must agree on that, with no word from
their parent, so the first of them to begin records the pass in the shared state and the others find it there.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from cellfeed._deal import Deal, Dealer
from cellfeed._epochs import callers
from cellfeed._epochs.marks import Mark, SamplerMarks
from cellfeed._epochs.shared import SharedState
from cellfeed._process import user_name, worker_info
from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.findings import Finding, Refused
from cellfeed_proto.v1 import feed_pb2 as pb

_KEPT_PASSES = 16
_FEW_BATCHES = 8  # A resumed pass that is left within so many is judged by the pass after it.
_COUNTED_BATCHES = 16  # A power of two. After so many, a pass's count is shared only when it has doubled.


def is_peek(taken: int) -> bool:
    """Whether a pass that is unfinished, with so many batches surely taken, may be only a look at the data."""
    return taken < 2


class Pass(NamedTuple):
    epoch: int
    deal: Deal
    trainer: pb.StreamRequest.Trainer
    steps: range  # The ones that this process yields.
    number: int  # Counts the dataset's passes, from 1.
    ahead: int  # The batches that workers may make before the trainer takes any.
    dropped: list[int] | None  # The epoch whose rest this pass skips, and the step that shows it was not meant.

    def surely_taken(self, step: int) -> int:
        """How many batches the trainer has asked for, once that of `step` is made."""
        return max(step + 1 - self.ahead, 0)


class EpochPosition:
    """Part of it is this process's own, and part is shared with the dataset's DataLoader workers."""

    def __init__(
        self, dealer: Dealer, rank: tuple[int, int] | None, name: str, judge: Callable[[Iterable[Finding]], None]
    ) -> None:
        self._name = name
        self._user = user_name()
        self._judge = judge
        self._dealer = dealer
        self._length = dealer.length
        self._repeat = dealer.repeat
        # "next" at the end of an epoch means the epoch after, unless "finish" asks for the empty rest of this one.
        place = {"next": [0, 0], "finish": False, "loaded": None, "last": None, "passes": []}
        # "history" has the latest of the "begun" passes, and how many batches of each the trainer took.
        self._shared = SharedState({**place, "begun": 0, "history": [], "told": False, "fit": None}, rank)
        self._yielded: tuple[int, int] | None = None  # Epoch and position, once this process has begun a pass.
        self._left: int | None = None
        self._next_worker = 0  # Whose turn it is after the batch last yielded here.
        self._iterators = 0  # Made so far: it is the same number in all the workers of a pass.
        self._batches = 0
        self._has_module = False
        self._began_in = 0  # The process in which this copy last began a pass.
        self._resumed = self._running = 0  # The iterator that StatefulDataLoader restored, and the last to begin.

    def judge(self, findings: Iterable[Finding]) -> None:
        self._judge(findings)

    def rank(self, state: dict[str, Any] | None = None) -> tuple[int, int, str]:
        if state is None:
            with self._shared.edit() as state:
                return self.rank(state)
        if isinstance(state["rank"], str):
            raise Error(state["rank"])
        return tuple(state["rank"])

    @property
    def dealer(self) -> Dealer:
        return self._dealer

    @cached_property
    def marks(self) -> SamplerMarks:
        return SamplerMarks(self._shared)

    @property
    def rank_is_detected(self) -> bool:
        return not self._shared.rank_is_given

    def follow(self, trainer: Any) -> None:
        """For a data module, which keeps the trainer and this position in step by itself."""
        self._has_module = True
        self._shared.follow(trainer)

    def _upcoming(self, state: dict[str, Any], iterator: int = -1) -> tuple[int, int]:
        (epoch, position) = state["next"]
        finish = state["finish"] or iterator == self._resumed
        return (epoch + 1, 0) if position == self._length and (self._repeat or not finish) else (epoch, position)

    def set_epoch(self, epoch: int) -> None:
        with self._shared.edit() as state:
            if (left := _left_resumption(state)) and is_peek(left["least"]) and left["start"][0] == epoch:
                state["loaded"] = left["start"]
            loaded = state["loaded"]
            kept = loaded is not None and loaded[0] == epoch
            state.update(next=loaded if kept else [epoch, 0], finish=True, last=None, chosen=epoch, told=True)
        self._yielded = self._left = None
        self._dealer.set_epoch(epoch)

    def load(self, epoch: int, position: int, next_worker: int | None, mark: Mark | None = None) -> None:
        """In a worker with `next_worker`, this is one of several workers' states, and the furthest is the true one."""
        info = worker_info()
        with self._shared.edit() as state:
            state["told"] = True
            if info is None or next_worker is None:
                state.update(next=[epoch, position], finish=False, loaded=[epoch, position], last=None, mark=mark)
                self.marks.forget_own()
                self._yielded = self._left = None
                return
            record = self._record(state, info, self._iterators + 1)
            if "start" not in record or [epoch, position] > record["start"]:
                record.update(start=[epoch, position], first=next_worker)
                state.update(next=[max(epoch + 1, state.get("chosen", 0)), 0], loaded=None, mark=mark)
        self._yielded = (epoch, position)
        self._next_worker = next_worker

    def rewind(self) -> None:
        """Unlike `set_epoch(0)`, this drops a loaded position too."""
        self.load(0, 0, None)

    def upcoming(self, iterator: int = -1) -> list[int]:
        """The epoch and position at which an iterator's pass would begin."""
        with self._shared.edit() as state:
            return list(self._upcoming(state, iterator))

    def resume_pass(self, iterator: int, start: list[int] | None) -> None:
        with self._shared.edit() as state:
            state.update(next=start or state["next"], loaded=start or state["loaded"])
        self._resumed = iterator

    def is_untold(self) -> bool:
        """Whether nothing has ever chosen an epoch or loaded a state."""
        with self._shared.edit() as state:
            return not state["told"]

    def is_loaded(self) -> bool:
        """Whether a loaded state waits for its pass."""
        with self._shared.edit() as state:
            return state["loaded"] is not None

    def new_iterator(self) -> int:
        self._iterators += 1
        if worker_info() is None:
            return self._iterators
        with self._shared.edit() as state:
            if "start" not in self._record(state, worker_info(), self._iterators):
                self._yielded = None
                self._next_worker = 0
        return self._iterators

    def _record(self, state: dict[str, Any], info: Any, iterator: int) -> dict[str, Any]:
        """This worker's pass. The seed alone would not name it: users reseed, and persistent workers keep theirs."""
        mark = [info.seed - info.id, iterator]
        launch = self._shared.launch.number - info.id
        for record in state["passes"]:
            if record["mark"] == mark and abs(record["launch"] - launch) < info.num_workers:
                return record
        state["passes"] = [*state["passes"][-_KEPT_PASSES:], {"mark": mark, "launch": launch}]
        return state["passes"][-1]

    def begin(self, iterator: int) -> Pass:
        """Starts a pass, unless it is refused."""
        info = worker_info()
        with self._shared.edit() as state:
            trainer = self._trainer(state)
            record = {} if info is None else self._record(state, info, iterator)
            if "refusal" in record:
                raise Refused(record["refusal"])
            if not record.get("number"):
                fit = callers.running_fit() if info is None else self._shared.launch.fit
                try:
                    record["dropped"] = self._dropped(state, fit, "start" in record, trainer.world_size)
                    self._keep_up(state, fit, "start" in record)
                except Refused as error:
                    record["refusal"] = str(error)  # A late worker must not begin it once the cause is mended.
                    raise
            epoch, position = record.get("start") or self._upcoming(state, iterator)
            self._dealer.set_epoch(epoch)
            deal = self._dealer.deal(position, trainer.world_size)
            self._dealer.validate(deal)
            if "start" not in record:
                record.update(start=[epoch, position], first=0)
                state.update(next=[epoch + 1, 0], finish=False, loaded=None, chosen=0)
                if not position:
                    state["mark"] = None
            if not record.get("number"):
                record["number"] = state["begun"] = state["begun"] + 1
                state["last"] = {"start": [epoch, position], "world": trainer.world_size, "workers": info is not None}
                counts = {"least": 0, "most": 0, "ended": not deal.steps, "steps": deal.steps}
                entry = {"number": state["begun"], "start": [epoch, position], "when": time.time(), **counts}
                state["history"] = [*state["history"], entry][-limits.MEETING_PASSES :]
        first, stride = (0, 1) if info is None else ((info.id - record["first"]) % info.num_workers, info.num_workers)
        self._yielded = self._place(epoch, deal.position_after(0))
        self._left = deal.steps
        self._batches = 0
        self.marks.forget_own()
        self._next_worker = record["first"]
        self._running = iterator
        self._began_in = os.getpid()
        ahead = 0 if info is None else self._shared.launch.prefetch_factor * info.num_workers
        return Pass(epoch, deal, trainer, range(first, deal.steps, stride), record["number"], ahead, record["dropped"])

    def _dropped(self, state: dict[str, Any], fit: callers.Fit | None, restored: bool, world: int) -> list[int] | None:
        """Before a pass: refuses it after a peek at a resumed one. After a few batches, it gives `Pass.dropped`.

        A loop of so many steps an epoch leaves a resumed pass early too, but it gets no further in the next.
        """
        same_fit = fit is not None and (state["fit"] or {}).get("name") == fit.name  # Lightning leaves on purpose.
        if restored or same_fit or (left := _left_resumption(state)) is None:
            return None
        epoch, position = left["start"]
        if is_peek(left["least"]):
            self._judge([_lost_after_a_peek(epoch)])
            return None
        reached = math.ceil(position / (self._dealer.batch_size * world)) + left["most"]
        step = min(2 * reached, self._dealer.deal(0, world).steps - 1)
        return [epoch, step] if left["most"] <= _FEW_BATCHES and step >= reached else None

    def _keep_up(self, state: dict[str, Any], fit: callers.Fit | None, restored: bool) -> None:
        """Before a pass: goes to a resumed trainer's epoch, or refuses. `restored` is whether workers loaded states."""
        earlier = state["fit"] or {}
        same_fit = fit is not None and earlier.get("name") == fit.name
        if fit is None or self._has_module:
            return
        loaded = restored or state["loaded"] is not None
        chosen = state["told"] and state["last"] is None
        if not same_fit:
            if loaded or not (chosen and self._repeat):
                self._judge(_lost_under_lightning(fit, loaded, self._repeat))
            if fit.epoch and not (loaded or chosen):
                state["next"] = [fit.epoch, 0]
        elif earlier["epoch"] == fit.epoch and fit.starts_epoch and self._began_in != os.getpid() and not chosen:
            # After reloading its loaders, Lightning starts their workers twice, and takes nothing from the first.
            state["next"] = earlier["start"]
        state["fit"] = {"name": fit.name, "epoch": fit.epoch, "start": state["next"]}

    def _trainer(self, state: dict[str, Any]) -> pb.StreamRequest.Trainer:
        rank, world, job = self.rank(state)
        return pb.StreamRequest.Trainer(
            job=job, rank=rank, world_size=world, instance=state["instance"], name=self._name, user=self._user
        )

    def account(self) -> pb.MeetRequest:
        """Who this is and what it has read, for the server to compare with the other ranks."""
        with self._shared.edit() as state:
            request = pb.MeetRequest(trainer=self._trainer(state), run=state["run"], begun=state["begun"])
        request.said_at = time.time()
        request.age_seconds = request.said_at - state["made"]
        for entry in state["history"]:
            (epoch, start) = entry["start"]
            least = entry["least"]
            past_a_peek = not is_peek(least) or entry["ended"]
            said = request.passes.add(epoch=epoch, start=start, least=least, most=entry["most"])
            said.past_a_peek = past_a_peek
            said.sampler = entry.get("agreed", "")
        return request

    def has_begun(self) -> bool:
        """Whether a pass ever has, here or in a worker."""
        with self._shared.edit() as state:
            return bool(state["begun"])

    def store_address(self) -> list[Any] | None:
        with self._shared.edit() as state:
            return state["store"] if state["run"] else None

    def seconds_since_earlier_pass(self) -> float:
        """Since the pass before the latest began, or else since the dataset was made."""
        with self._shared.edit() as state:
            return time.time() - max([state["made"], *(entry["when"] for entry in state["history"][-2:-1])])

    def _place(self, epoch: int, position: int) -> tuple[int, int]:
        crossed = (position - 1) // self._length if position else 0
        return epoch + crossed, position - crossed * self._length

    def advance(self, current: Pass, step: int) -> int:
        """Call before yielding the batch of `step`. Gives the position after it."""
        if current.dropped and step == current.dropped[1]:
            self._judge([_lost_after_a_few_batches(current.dropped[0])])
        before = self._yielded
        reached = current.deal.position_after(step + 1)
        self._yielded = self._place(current.epoch, reached)
        self._left = current.deal.steps - step - 1
        self._batches = self._batches + 1
        if (info := worker_info()) is not None:
            self._next_worker = (info.id + 1) % info.num_workers
        if not current.steps.start:
            self._count(current, step)
        if before is not None and before[0] < self._yielded[0]:
            with self._shared.edit() as state:
                state["next"] = max(state["next"], [self._yielded[0] + 1, 0])
        return reached

    def _count(self, current: Pass, step: int) -> None:
        """Shares bounds on the batches taken. It does so as the pass goes, since a worker may end at any time."""
        made = self._batches
        ended = step == current.steps[-1]
        if made > _COUNTED_BATCHES and made.bit_count() > 1 and not ended:
            return
        most = made if made < _COUNTED_BATCHES else 2 * made
        with self._shared.edit() as state:
            for entry in state["history"]:
                if entry["number"] == current.number:
                    entry.update(least=current.surely_taken(step), most=most * current.steps.step, ended=ended)

    def run_out(self, current: Pass) -> None:
        """For a pass whose length was not known, once it has no more batches."""
        self._yielded = current.epoch, self._length
        with self._shared.edit() as state:
            for entry in state["history"]:
                entry["ended"] |= entry["number"] == current.number

    def latest_epoch(self) -> int:
        """That of the pass under way or last made, or else of the next."""
        with self._shared.edit() as state:
            return state["last"]["start"][0] if state["last"] else self._upcoming(state)[0]

    def end(self, iterator: int) -> None:
        if iterator == self._running:
            self._left = None

    def steps_left(self) -> int:
        with self._shared.edit() as state:
            if self._left is not None and state["last"] is not None and not state["last"]["workers"]:
                return self._left
            return self._dealer.deal(self._upcoming(state)[1], self.rank(state)[1]).steps

    def to_save(self, steps_done: int | None) -> dict[str, int]:
        """The epoch and position, for a saved state."""
        in_worker = worker_info() is not None
        if steps_done is None and in_worker and self._yielded is not None:
            return {"epoch": self._yielded[0], "position": self._yielded[1], "next_worker": self._next_worker}
        with self._shared.edit() as state:
            last = state["last"]
            if steps_done is not None:
                epoch, start = last["start"] if last else self._upcoming(state)
                deal = self._dealer.deal(start, last["world"] if last else self.rank(state)[1])
                if steps_done > deal.steps:
                    raise Error(f"steps_done={steps_done} but this pass has {deal.steps} steps; count from its start")
                place = self._place(epoch, deal.position_after(steps_done))
            elif in_worker:
                epoch, start = self._upcoming(state)
                return {"epoch": epoch, "position": start, "next_worker": 0}
            elif last is not None and last["workers"]:
                raise Error(
                    "this process cannot see what its DataLoader workers have delivered; "
                    "pass steps_done=, or use torchdata's StatefulDataLoader"
                )
            else:
                place = self._yielded or state["next"]
        return {"epoch": place[0], "position": place[1]}


def _left_resumption(state: dict[str, Any]) -> dict[str, Any] | None:
    """The last pass, if it began inside an epoch and was left unfinished, and nothing was chosen since."""
    if state["last"] is None:
        return None
    last = state["history"][-1]
    number, taken = state.get("delivered", (0, None))
    if number == last["number"] and taken is not None and state["last"]["workers"]:
        last = {**last, "least": taken, "most": taken, "ended": taken >= last["steps"]}
    return last if last["start"][1] and not last["ended"] else None


def _lost_after_a_peek(epoch: int) -> Finding:
    return Finding(
        "lost_epoch",
        f"the pass that resumed epoch {epoch} was left after a peek, and this one would drop the rest of that epoch",
        f"peek with batch_at, or call set_epoch({epoch}) to go back to the loaded state, or set_epoch({epoch + 1}) to "
        "go on",
    )


def _lost_after_a_few_batches(epoch: int) -> Finding:
    return Finding(
        "lost_epoch",
        f"the pass that resumed epoch {epoch} was left after a few batches, and this one goes much further, so the "
        "rest of that epoch was dropped",
        f"peek with batch_at, or load the state again after peeking, or call set_epoch({epoch + 1}) before this pass",
    )


def _lost_under_lightning(fit: callers.Fit, loaded: bool, repeat: bool) -> Iterator[Finding]:
    """For the first pass of a run. `loaded` is whether it goes on from a state."""
    if repeat and fit.resumed and not loaded:
        yield Finding(
            "lost_epoch",
            "Lightning resumed, but the checkpoint does not say where this endless stream stood",
            "train with RemoteDataModule, which saves that; for this checkpoint, choose an unused epoch with set_epoch",
        )
    elif fit.batches_done and not loaded:
        done = fit.batches_done
        yield Finding(
            "lost_epoch",
            f"Lightning resumed after {done:,} batches of epoch {fit.epoch}, but the dataset would start that epoch "
            "again, since a DataLoader or other wrapper kept its position out of the checkpoint",
            "train with RemoteDataModule or the bare RemoteDataset; for this checkpoint, on as many ranks as before, "
            f"first call set_epoch({fit.epoch}) and load_state_dict(dataset.state_dict(steps_done={done}))",
        )
    elif fit.miscounts and not repeat:
        yield Finding(
            "lost_epoch",
            f"with max_steps, Lightning would end epoch {fit.epoch} after one batch, since it resumed between epochs",
            "give the Trainer max_epochs in place of max_steps, or train with RemoteDataModule",
        )
    elif repeat and fit.resumed and fit.reads_ahead:
        yield Finding(
            "lost_epoch",
            "with repeat=True, Lightning reads a batch ahead, so the resumed run would skip that batch",
            "train with RemoteDataModule, or give the Trainer a whole number as limit_train_batches",
        )
