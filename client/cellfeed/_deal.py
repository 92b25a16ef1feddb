"""Who gets which positions of an epoch. Pure arithmetic, the same on every rank."""

from dataclasses import dataclass, replace
from functools import cached_property

from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb


@dataclass(frozen=True)
class Deal:
    """Positions `start` to `length` of an epoch, dealt to `world` ranks in steps of one batch each.

    `start`, `length` and `batch` are multiples of `unit`, and so is every cut. With `repeat` the steps never end,
    and positions past `length` lie in later epochs.
    """

    length: int
    start: int
    batch: int
    world: int
    unit: int = 1
    drop_last: bool = False
    repeat: bool = False

    @cached_property
    def _shape(self) -> tuple[int, int]:
        """The number of steps of full batches, and of uneven steps after them."""
        stride = self.batch * self.world
        if self.repeat:
            return (limits.POSITION - self.start) // stride, 0
        full, tail = divmod(self.length - self.start, stride)
        if self.drop_last or not tail:
            return full, 0
        return (full - 1, 2) if full and tail // self.unit < 2 * self.world else (full, 1)

    @cached_property
    def steps(self) -> int:
        return sum(self._shape)

    @property
    def has_empty_batch(self) -> bool:
        return self._shape[1] > 0 and self._edge(self.steps * self.world - 1) == self.length

    def _edge(self, batch_number: int) -> int:
        full, uneven = self._shape
        into_tail = batch_number - full * self.world
        if into_tail <= 0:
            return self.start + batch_number * self.batch
        tail_start = self._edge(full * self.world)
        size, larger = divmod((self.length - tail_start) // self.unit, uneven * self.world)
        return tail_start + (into_tail * size + min(into_tail, larger)) * self.unit

    def bounds(self, step: int, rank: int) -> tuple[int, int]:
        """The half-open range of positions in a rank's batch."""
        number = step * self.world + rank
        return self._edge(number), self._edge(number + 1)

    def position_after(self, steps: int) -> int:
        """Where the epoch stands when every rank has had `steps` batches. A dropped tail counts as done."""
        return self.length if steps >= self.steps else self._edge(steps * self.world)

    def runs(self, rank: int, steps: range) -> list[pb.StreamRequest.Run]:
        """A rank's batches at `steps`, in the form that a StreamRequest takes."""
        even = range(steps.start, min(steps.stop, self._shape[0]), steps.step)
        runs = []
        if even:
            stride = even.step * self.world * self.batch
            start = self.bounds(even[0], rank)[0]
            runs.append(pb.StreamRequest.Run(start=start, size=self.batch, stride=stride, count=len(even)))
        for step in steps[len(even) :]:
            start, stop = self.bounds(step, rank)
            if stop > start:
                runs.append(pb.StreamRequest.Run(start=start, size=stop - start, stride=stop - start, count=1))
        return runs


@dataclass(frozen=True)
class Dealer:
    name: str  # The dataset's.
    length: int  # The cells in an epoch.
    batch_size: int
    unit: int  # The cells in a set, which is never split.
    drop_last: bool
    repeat: bool
    allow_empty: bool

    def on(self, name: str, length: int) -> "Dealer":
        """Once the server has said these."""
        return replace(self, name=name, length=length)

    @property
    def has_length(self) -> bool:
        return not self.repeat

    def set_epoch(self, epoch: int) -> None:
        """Before an epoch is dealt."""

    def deal(self, start: int, world_size: int) -> Deal:
        """The rest of an epoch, from position `start`."""
        return Deal(self.length, start, self.batch_size, world_size, self.unit, self.drop_last, self.repeat)

    def validate(self, deal: Deal) -> None:
        """Refuses a deal with an empty batch, or a whole epoch with no batch."""
        left = (deal.length - deal.start) // deal.unit
        if deal.has_empty_batch and not self.allow_empty:
            raise Error(
                f"dataset {self.name!r}: {left:,} {'sets' if deal.unit > 1 else 'cells'} cannot give each of "
                f"{deal.world} ranks the same number of batches unless some are empty; "
                "use fewer ranks or a larger batch_size, or pass drop_last=True or allow_empty=True"
            )
        self.require_a_batch(deal)

    def require_a_batch(self, deal: Deal) -> None:
        if not deal.steps and not deal.start:
            ranks = f" for each of {deal.world} ranks" if deal.world > 1 else ""
            raise Error(
                f"dataset {self.name!r}: drop_last leaves no batch, since its {deal.length:,} cells do not fill one of "
                f"{deal.batch:,}{ranks}; lower batch_size, or pass drop_last=False"
            )
