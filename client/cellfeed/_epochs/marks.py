"""What a caller's sampler has drawn, as running hashes: for saved states, and for workers and ranks to compare."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from cellfeed._epochs.shared import SharedState
from cellfeed_proto.errors import Error

Mark = dict[str, Any]  # The hash of an epoch's first so many batches. `sampler.py` makes them.
_KEPT = 256


def saved_mark(state: Mapping[str, Any]) -> Mark | None:
    if (mark := state.get("sampler")) is None:
        return None
    if not isinstance(mark, Mapping) or mark.keys() != {"epoch", "batches", "hash", "shard"}:
        raise Error("the state's 'sampler' is damaged; pass what state_dict() returned")
    return dict(mark)


class SamplerMarks:
    """Passes are given by their numbers. The shared state lacks these keys until a sampler is used."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._own: deque[Mark] = deque(maxlen=_KEPT)  # Of the latest batches that this process yielded.

    def forget_own(self) -> None:
        self._own.clear()

    def loaded(self, epoch: int) -> Mark | None:
        with self._shared.edit() as state:
            mark = state.get("mark")
        return mark if mark and mark["epoch"] == epoch else None

    def agrees_on(self, number: int, first: Mark, for_ranks: str) -> bool:
        """Records the mark of a pass's first step. False if another worker has recorded another."""
        with self._shared.edit() as state:
            for earlier in state["history"][:-1]:
                earlier.pop("latest", None)
            entry = _entry(state, number)
            entry["agreed"] = for_ranks
            return bool(entry.setdefault("mark", first) == first)

    def note(self, number: int, ahead: int, mark: Mark) -> None:
        """Of the batch that is about to be yielded. Workers, which are up to `ahead` batches early, share theirs."""
        self._own.append(mark)
        if ahead:
            with self._shared.edit() as state:
                entry = _entry(state, number)
                # They end their batches in any order, and a trainer may itself read a few ahead.
                entry["latest"] = [*entry.get("latest", []), mark][-(2 * ahead + 8) :]

    def opening(self, first_batch: str | None = None) -> str | None:
        """A hash of the first batch that the sampler gave in epoch 0. The first that is given is kept."""
        with self._shared.edit() as state:
            state["opening"] = state.get("opening") or first_batch
            return state["opening"]

    def to_save(self, epoch: int, batches: int) -> dict[str, Any]:
        """For a state after so many batches: the latest mark that it can be checked by, and the opening."""
        with self._shared.edit() as state:
            entry = _entry(state, state.get("begun", 0))
            known = [state.get("mark"), entry.get("mark"), *entry.get("latest", []), *self._own]
        earlier = (dict(mark) for mark in known if mark and mark["epoch"] == epoch and mark["batches"] <= batches)
        latest = max(earlier, key=lambda mark: mark["batches"], default=None)
        return {key: value for key, value in {"sampler": latest, "sampler_opening": self.opening()}.items() if value}


def _entry(state: dict[str, Any], number: int) -> dict[str, Any]:
    return next((entry for entry in state.get("history", []) if entry["number"] == number), {})
