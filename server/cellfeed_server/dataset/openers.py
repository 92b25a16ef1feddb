"""Opens a dataset's sources. Opening holds the GIL, so helper processes share a long list of HDF5 files.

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
from functools import partial

from cellfeed_proto.errors import Error
from cellfeed_proto.scheduling import CORES
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.dataset import records
from cellfeed_server.dataset.ahead import in_order
from cellfeed_server.dataset.features import Genes
from cellfeed_server.dataset.members import Member, open_member
from cellfeed_server.dataset.remembered import RememberedMembers
from cellfeed_server.dataset.survey import sampled_runs
from cellfeed_server.sources.formats.hdf5.file import is_hdf5
from cellfeed_server.store.store import Store

FILES_A_PROCESS = 200  # Fewer are opened before a helper has started.
_FILES_A_TASK = 50  # Each task sends its gene lists back once.
_MOST_PROCESSES = 8
_LOOKS_AT_ONCE = 64  # Each is one small request at most for a file.
_BUDGET_A_HELPER = 1 << 30  # Helpers are outside the budget, so a small one is taken as a sign of a small machine.

Job = tuple[SourceSpec, str]


def open_members(
    specs: list[SourceSpec], ids: list[str], store: Store
) -> Generator[tuple[int, Member | Error], None, None]:
    """Each with its place in `specs`. Those that the disk cache remembers come first. Close it to end the helpers."""
    runs = sampled_runs(len(specs))
    jobs, known = list(zip(specs, ids, strict=True)), dict[str, Genes]()
    if store.disk is None or len(jobs) < records.FEWEST_SOURCES:
        with closing(_open_all(jobs, store, runs, known)) as opened:
            yield from enumerate(opened)
        return
    remembered, unknown = RememberedMembers(specs, store.disk, runs, store.budget.limit, known), []
    looks = in_order(((is_url(spec.path), partial(remembered.look, spec)) for spec in specs), _LOOKS_AT_ONCE)
    for number, candidate in enumerate(looks):
        if candidate is None or (recalled := remembered.recall(*jobs[number], candidate)) is None:
            unknown.append(number)
        else:
            yield number, recalled
    with closing(_open_all([jobs[number] for number in unknown], store, runs, known)) as opened:
        for number, member in zip(unknown, opened, strict=True):
            if isinstance(member, Member):
                remembered.keep(member)
            yield number, member


def _open_all(
    jobs: list[Job], store: Store, runs: int, known: dict[str, Genes]
) -> Generator[Member | Error, None, None]:
    """In order."""
    open_one = partial(open_member, runs=runs, disk=store.disk, budget=store.budget.limit)
    if jobs and store.disk is not None:
        store.disk.recount()
    specs = [spec for spec, _ in jobs]
    tasks = [jobs[start : start + _FILES_A_TASK] for start in range(0, len(jobs), _FILES_A_TASK)]

    def attempt(job: Job, opened: Member | None) -> Member | Error:
        try:
            return opened or open_one(*job, known=known.copy() if is_url(job[0].path) else known)
        except Error as error:
            return error

    with ExitStack() as stack:
        shared = _share_out(tasks, _count_processes(specs, store), open_one, stack)
        for number, task in enumerate(tasks):
            helped = shared.pop(number, None)
            ready = helped.result() if helped is not None and helped.exception() is None else {}
            steps = ((is_url(job[0].path), partial(attempt, job, ready.get(place))) for place, job in enumerate(task))
            for member in in_order(steps):
                if isinstance(member, Error):
                    yield member
                    continue
                for views in (member.views, member.modalities):
                    for name, view in views.items():
                        views[name] = view._replace(genes=known.setdefault(view.genes.digest, view.genes))
                yield member


def _count_processes(specs: list[SourceSpec], store: Store) -> int:
    """This one included."""
    affordable = 1 + store.budget.limit // _BUDGET_A_HELPER
    count = min(CORES, store.threads, affordable, _MOST_PROCESSES, len(specs) // FILES_A_PROCESS)
    return count if count > 1 and all(os.path.isfile(spec.path) for spec in specs) else 1


def _share_out(
    tasks: list[list[Job]], processes: int, open_one: Callable[..., Member], stack: ExitStack
) -> dict[int, Future[dict[int, Member]]]:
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

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_after_it, daemon=True).start()


def _open_files(open_one: Callable[..., Member], jobs: list[Job]) -> dict[int, Member]:
    members, known = {}, dict[str, Genes]()
    for place, (spec, source_id) in enumerate(jobs):
        with suppress(Error, OSError):
            if is_hdf5(spec.path):
                members[place] = open_one(spec, source_id, known=known)
    return members
