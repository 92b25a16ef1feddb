"""Page-locked memory, which a CUDA device copies from while the trainer goes on."""

import os
from collections import deque
from typing import Any

from cellfeed_proto.native import Array

_MOST_COPIES = 4  # Batches. A trainer that is further ahead of its device waits, or pinned memory would pile up.


def allocate_pinned(device: int, size: int) -> Array:
    import torch

    with torch.cuda.device(device):
        # torch would round up to a power of two in any case.
        return torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8, pin_memory=True).numpy()


class PendingCopies:
    """Keeps each batch's host memory out of the pool until the event after its copies has completed."""

    def __init__(self) -> None:
        self._copies: deque[tuple[Any, Any]] = deque()
        self._owner = os.getpid()

    def add(self, event: Any, source: Any) -> None:
        self._copies.append((event, source))
        while self._copies and (len(self._copies) > _MOST_COPIES or self._copies[0][0].query()):
            self._finish_oldest()

    def finish(self) -> None:
        while self._copies and os.getpid() == self._owner:  # A forked child cannot use CUDA.
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        self._copies[0][0].synchronize()
        self._copies.popleft()
