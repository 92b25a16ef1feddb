"""A training loop that Python bounds, as a small model on a GPU is: many torch calls, each with next to no work."""

import statistics
import time
from collections.abc import Callable, Iterable
from itertools import islice, repeat
from typing import Any

import torch

STEPS = 1_200
_UNTIMED_STEPS = 20
_LAYERS = 6
_PAIRS = 5


def kept_share(epoch: Callable[[], Iterable[Any]]) -> dict[str, float]:
    """The loop's rate when it takes a batch at each step, over its rate alone. The two alternate."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(_LAYERS)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.ones(4, 8)

    def step_seconds(batches: Iterable[Any]) -> float:
        times = []
        for _ in islice(batches, _UNTIMED_STEPS + STEPS):
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
            times.append(time.perf_counter())
        return (times[-1] - times[_UNTIMED_STEPS - 1]) / STEPS

    pairs = [(step_seconds(repeat(None)), step_seconds(epoch())) for _ in range(_PAIRS)]
    return {
        "share": statistics.median(alone / fed for alone, fed in pairs),
        "step_microseconds": statistics.median(alone for alone, _ in pairs) * 1e6,
    }


def as_tensor(matrix: Any, dense: bool) -> torch.Tensor:
    """A peer's SciPy batch, in the form that cellfeed gives."""
    if dense:
        return torch.from_numpy(matrix.toarray())
    parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)
