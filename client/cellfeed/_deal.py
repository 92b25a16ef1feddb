"""Who gets which positions of an epoch. Pure arithmetic, the same on every rank."""

from dataclasses import dataclass
from functools import cached_property

from cellfeed_proto import limits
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

    @property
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
