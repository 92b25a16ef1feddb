"""Several threads make a pass's batches: the same ones, in order, in bounded memory."""

import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from cellfeed import Connection, GeneTokens, Log1p, RemoteDataset
from cellfeed._batch.layouts import PendingCopies
from cellfeed._batch.prefetch import Ahead, Prefetch
from cellfeed._memory import BufferPool, Buffers
from cellfeed._process import quotas, rank_cores
from cellfeed_proto.native import address
from tests.support import Server, eventually


def prefetch_threads():
    return sum(thread.name == "cellfeed-prefetch" for thread in threading.enumerate())


@pytest.fixture(scope="module")
def served(large):
    with Server(large.folder) as server:
        yield server.address


@pytest.mark.parametrize("batch_size", [100, 9_000])  # Many batches to a frame, and more frames to a batch than slots.
def test_threads_give_the_stored_rows_in_one_threads_order(large, served, batch_size):
    def cells(**connection):
        return RemoteDataset(Connection(served, **connection), batch_size=batch_size, layout="scipy")

    before, batches, most = prefetch_threads(), [], 0
    for batch in cells(threads=6):
        batches.append(batch)
        most = max(most, prefetch_threads() - before)
    assert 1 < most <= 6 and prefetch_threads() <= before
    for batch, alone in zip(batches, cells(prefetch=0), strict=True):
        np.testing.assert_array_equal(batch["index"], alone["index"])
        assert (batch["X"] != large.X[batch["index"]]).nnz == 0


def test_random_tokens_do_not_depend_on_threads(atlas):
    steps = [Log1p(), GeneTokens(list(atlas.cells.var_names), max_length=20, keep="random", bins=9)]
    one, four = (
        RemoteDataset(Connection(atlas.address, threads=n), batch_size=16, preprocess=steps, layout="scipy")
        for n in (1, 4)
    )
    np.testing.assert_equal(list(one), list(four))


def sized(number, nbytes=1):
    return SimpleNamespace(number=number, nbytes=nbytes)


def test_a_failure_comes_after_the_slower_results_before_it():
    failed = threading.Event()

    def work(number):
        if number == 4:
            failed.set()
            raise ValueError(number)
        assert number != 3 or failed.wait(30)
        return sized(number)

    with closing(Prefetch((n for n in range(99)), [work], Ahead(8, 4), lambda: None)) as results:
        assert [next(results).number for _ in range(4)] == [0, 1, 2, 3]
        with pytest.raises(ValueError, match="4"):
            next(results)
    assert not any(thread.is_alive() for thread in results.threads)


@pytest.mark.parametrize(
    ("nbytes", "made", "threads"), [(10, 9, 1), (1 << 20, 9, 8), (70 << 20, 2, 2), (1 << 30, 1, 1)]
)
def test_threads_and_run_ahead_suit_the_size_of_results(nbytes, made, threads):
    begun = []
    stages = [lambda number: begun.append(number) or sized(number, nbytes)]
    with closing(Prefetch((n for n in range(99)), stages, Ahead(9, 8, 1 << 20), lambda: None)) as results:
        eventually(lambda: len(begun) >= made)
    assert (len(begun), len(results.threads)) == (made, threads)


@pytest.mark.parametrize(
    ("allowed", "env", "cores"),
    [
        (32, {}, 32),
        (32, {"LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "1", "WORLD_SIZE": "64"}, 8),
        (32, {"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, 16),
        (8, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_ON_NODE": "32"}, 8),
        (32, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_ON_NODE": "32"}, 8),
        (32, {"LOCAL_WORLD_SIZE": "many"}, 32),
    ],
)
def test_ranks_on_a_node_divide_its_cores(allowed, env, cores):
    assert rank_cores(allowed, env) == cores


def test_cpu_limits_are_read_from_both_versions_of_control_groups(tmp_path):
    files = {
        "proc/self/cgroup": "3:cpuset:/job\n2:cpu,cpuacct:/job\n0::/pod/box\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "600000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path)) == [6, 3]


class CopyEvent:
    """Stands for a CUDA event."""

    done = False

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True


def test_memory_is_not_used_again_until_its_copy_has_completed():
    pool, copies, last_event = BufferPool(), PendingCopies(), {}
    for _ in range(20):
        array = Buffers(pool).empty((1 << 20,), np.uint8)
        assert address(array) not in last_event or last_event[address(array)].done
        last_event[address(array)] = event = CopyEvent()
        copies.add(event, array)
        del array
    assert len(last_event) == 5
    copies.finish()
    assert all(event.done for event in last_event.values())
