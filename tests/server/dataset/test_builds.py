"""Shared results, and the queue of builds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from cellfeed_proto.errors import Exhausted
from cellfeed_server.builds import BuildQueue
from cellfeed_server.memo import Memo
from cellfeed_server.owners import Cancelled
from cellfeed_server.work import Work

MB = 1 << 20


@dataclass(eq=False)
class Result:
    nbytes: int = MB


def gone():
    """The work of a caller that has left, which gives up wherever it would have to wait."""
    work = Work()
    work.stop.set()
    return work


def test_idle_results_give_way_and_those_in_use_do_not():
    results, built = Memo(3 * MB), []

    def get(key):
        return results.get(key, lambda: built.append(key) or Result(), Work())

    in_use = get("in use")
    for key in [*range(10), 9, 0]:
        get(key)
    assert results.kept_bytes <= 3 * MB
    del in_use
    get("in use")  # As between two passes of a job.
    assert built == ["in use", *range(10), 0]


def test_a_waiter_takes_over_from_a_builder_that_leaves():
    results, started, leave, result = Memo(MB), threading.Event(), threading.Event(), Result()

    def abandoned():
        started.set()
        leave.wait()
        raise Cancelled

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(results.get, "key", abandoned, Work())
        started.wait()
        second = pool.submit(results.get, "key", lambda: result, Work())
        try:
            with pytest.raises(Cancelled):
                results.get("key", Result, gone())
        finally:
            leave.set()
        assert isinstance(first.exception(), Cancelled)
        assert second.result() is result


@pytest.mark.parametrize(("at_once", "free"), [(1, 100 * MB), (2, 15 * MB)])
def test_a_large_build_waits_for_its_turn_and_for_room(at_once, free):
    queue = BuildQueue(at_once, lambda: free, lambda: False)
    with queue.turn("the first", 10 * MB, Work()):
        with pytest.raises(Cancelled), queue.turn("the second", 10 * MB, gone()):
            pass
        with queue.turn("a small one", MB, gone()):
            pass
    with queue.turn("the second", 10 * MB, gone()):
        pass


def test_a_build_frees_idle_results_before_it_is_refused():
    results = Memo(100 * MB)
    queue = BuildQueue(2, lambda: 50 * MB - results.kept_bytes, results.free_one)
    in_use = results.get("in use", lambda: Result(20 * MB), Work())
    results.get("idle", lambda: Result(20 * MB), Work())
    with queue.turn("grouping", 25 * MB, Work()):
        assert in_use.nbytes <= results.kept_bytes < 21 * MB
    refusal = r"grouping needs about 40 MiB outside the cache, .* has 29\.\d+ MiB free"
    with pytest.raises(Exhausted, match=refusal), queue.turn("grouping", 40 * MB, Work()):
        pass
