"""Opens many sources. Opening holds the GIL, so helper processes share a long list of HDF5 files.

A helper is only a shortcut: whatever it does not hand back is opened here, and so fails here with the usual error.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from cellfeed_proto.errors import Error
from cellfeed_proto.scheduling import CORES
from cellfeed_server import helpers
from cellfeed_server.catalog.features import Genes
from cellfeed_server.catalog.opening import open_record
from cellfeed_server.catalog.record import SourceRecord
from cellfeed_server.catalog.remembered import FEWEST_SOURCES, Remembered
from cellfeed_server.catalog.survey import sampled_runs
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.sources.formats.hdf5.file import is_hdf5
from cellfeed_server.sources.storage.hosts import outwaiting
from cellfeed_server.store.store import Store
from cellfeed_server.work import in_order

FILES_A_PROCESS = 200  # Fewer are opened before a helper has started.
_FILES_A_TASK = 50  # Each task sends its gene lists back once.
_MOST_PROCESSES = 8
_LOOKS_AT_ONCE = 64  # Each is one small request at most for a file.
_BUDGET_A_HELPER = 1 << 30  # Helpers are outside the budget, so a small one is taken as a sign of a small machine.


def open_records(specs: list[SourceSpec], store: Store) -> Generator[tuple[int, SourceRecord | Error], None, None]:
    """Each with its place in `specs`. Those that the disk cache remembers come first. Close it to end the helpers."""
    runs = sampled_runs(len(specs))
    known: dict[str, Genes] = {}
    if store.disk is None or len(specs) < FEWEST_SOURCES:
        with closing(_open_all(specs, store, runs, known)) as opened:
            yield from enumerate(opened)
        return
    remembered = Remembered(specs, store.disk, runs, known)
    unknown = []
    looks = in_order(((is_url(spec.path), partial(remembered.look, spec)) for spec in specs), _LOOKS_AT_ONCE)
    for number, candidate in enumerate(looks):
        if candidate is None or (recalled := remembered.recall(specs[number], candidate)) is None:
            unknown.append(number)
        else:
            yield number, recalled
    with closing(_open_all([specs[number] for number in unknown], store, runs, known)) as opened:
        for number, record in zip(unknown, opened, strict=True):
            if isinstance(record, SourceRecord):
                remembered.keep(record)
            yield number, record


def _open_all(
    specs: list[SourceSpec], store: Store, runs: int, known: dict[str, Genes]
) -> Generator[SourceRecord | Error, None, None]:
    """In order."""
    open_one = partial(open_record, runs=runs, disk=store.disk, budget=store.budget.limit)
    if specs and store.disk is not None:
        store.disk.recount()
    tasks = [specs[start : start + _FILES_A_TASK] for start in range(0, len(specs), _FILES_A_TASK)]

    def attempt(spec: SourceSpec, opened: SourceRecord | None) -> SourceRecord | Error:
        try:
            return opened or outwaiting(partial(open_one, spec, known=known.copy() if is_url(spec.path) else known))
        except Error as error:
            return error

    with ExitStack() as stack:
        shared = _share_out(tasks, _count_processes(specs, store), open_one, stack)
        for number, task in enumerate(tasks):
            helped = shared.pop(number, None)
            ready = helped.result() if helped is not None and helped.exception() is None else {}
            steps = ((is_url(spec.path), partial(attempt, spec, ready.get(place))) for place, spec in enumerate(task))
            for record in in_order(steps):
                yield record if isinstance(record, Error) else _with_shared_genes(record, known)


def _with_shared_genes(record: SourceRecord, known: dict[str, Genes]) -> SourceRecord:
    """Helpers and other threads make gene lists of their own."""
    matrices = {
        name: view._replace(genes=known.setdefault(view.genes.digest, view.genes))
        for name, view in record.matrices.items()
    }
    return replace(record, matrices=matrices)


def _count_processes(specs: list[SourceSpec], store: Store) -> int:
    """This one included."""
    affordable = 1 + store.budget.limit // _BUDGET_A_HELPER
    count = min(CORES, store.threads, affordable, _MOST_PROCESSES, len(specs) // FILES_A_PROCESS)
    return count if count > 1 and all(os.path.isfile(spec.path) for spec in specs) else 1


def _share_out(
    tasks: list[list[SourceSpec]], processes: int, open_one: Callable[..., SourceRecord], stack: ExitStack
) -> dict[int, Future[dict[int, SourceRecord]]]:
    """By task number. This process keeps its own turns, and all of them if no pool can be started."""
    if processes > 1:
        with suppress(OSError, BrokenProcessPool):
            pool = ProcessPoolExecutor(processes - 1, multiprocessing.get_context("spawn"), _follow_the_server)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            return {n: pool.submit(_open_files, open_one, task) for n, task in enumerate(tasks) if n % processes}
    return {}


def _follow_the_server() -> None:
    """A pool's process would otherwise wait for work for good, once the server has been killed."""

    def exit_after_it() -> None:
        server = multiprocessing.parent_process()
        assert server is not None
        server.join()
        os._exit(1)

    helpers.FOR_FILES.work_here()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_after_it, daemon=True).start()


def _open_files(open_one: Callable[..., SourceRecord], specs: list[SourceSpec]) -> dict[int, SourceRecord]:
    records: dict[int, SourceRecord] = {}
    known: dict[str, Genes] = {}
    for place, spec in enumerate(specs):
        with suppress(Error, OSError):
            if is_hdf5(spec.path):
                records[place] = open_one(spec, known=known)
    return records
