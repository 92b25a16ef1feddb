"""A thread that dies of a MemoryError must not leave the trainer waiting."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellfeed._batch.prefetch import Ahead, Prefetch
from tests import forks

PROGRAM = """
import os, sys, threading
import cellfeed
from grpc import _channel

def fail(*arguments):
    failed.set()
    raise MemoryError

def attempt(action):
    try:
        action()
    except (cellfeed.Error, MemoryError) as error:
        print(type(error).__name__, error)

def after_failure_of(owner, name, action):
    original = getattr(owner, name)
    failed.clear()
    setattr(owner, name, fail)
    attempt(action)
    assert failed.is_set()
    setattr(owner, name, original)

def dataset(prefetch):
    connection = cellfeed.Connection(sys.argv[1], retry_for=6, prefetch=prefetch)
    return cellfeed.RemoteDataset(connection, batch_size=100, layout="scipy", repeat=True)

failed = threading.Event()
batches = iter(dataset(int(sys.argv[2])))
next(batches)
after_failure_of(_channel, "_handle_event", lambda: all(batches))  # It runs in gRPC's polling thread.
after_failure_of(_channel._MultiThreadedRendezvous, "_next", lambda: dataset(0))
after_failure_of(_channel, "_run_channel_spin_thread", lambda: dataset(0))

left_open = iter(dataset(2))
print(len(next(left_open)["index"]))
failed.clear()
_channel._handle_event = fail  # Closing the call at exit kills the thread, if nothing does before.
"""


def test_a_dead_grpc_thread_is_an_error_and_the_process_still_exits(atlas):
    def run(prefetch):
        return forks.run_forked(forks.CLIENT, [sys.executable, "-c", PROGRAM, atlas.address, str(prefetch)], 120)

    with ThreadPoolExecutor(2) as pool:  # Each spends its time waiting for the dead thread.
        results = list(pool.map(run, (2, 0)))
    for result in results:
        assert result.returncode == 0, result.stderr
        assert "channel_spin" in result.stderr
        *errors, unstarted, served = result.stdout.splitlines()
        assert len(errors) == 2 and all(line.startswith("Error") and "ulimit -v" in line for line in errors)
        assert (unstarted.strip(), served) == ("MemoryError", "100")


def test_a_prefetch_thread_that_dies_without_a_word_is_an_error(monkeypatch):
    monkeypatch.setattr(Prefetch, "_run", lambda self: None)
    with pytest.raises(MemoryError, match="prefetch thread"):
        next(Prefetch(iter(()), (), Ahead(2), threading.Event().set))
