"""Opens a dataset's sources. Opening holds the GIL, so helper processes share a long list of HDF5 files.

A helper is only a shortcut: whatever it does not hand back is opened here, and so fails here with the usual error.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress

from cellfeed_proto.errors import Error
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.features import Genes
from cellfeed_server.dataset.members import Member, open_member
from cellfeed_server.dataset.survey import FEWEST_RUNS, MOST_RUNS
from cellfeed_server.sources.hdf5.file import is_hdf5
from cellfeed_server.store.store import CORES, Store

FILES_A_PROCESS = 200  # Fewer are opened before a helper has started.
_MOST_PROCESSES = 8
_BUDGET_A_HELPER = 1 << 30  # Helpers are outside the budget, so a small one is taken as a sign of a small machine.


def open_members(specs: list[SourceSpec], ids: list[str], store: Store) -> Generator[Member | Error, None, None]:
    """In order. Close the iterator to end the helpers."""
    # Fewer samples from each of many sources keep start-up short.
    runs = min(max(32 // max(len(specs), 1), FEWEST_RUNS), MOST_RUNS)
    jobs, disk, affordable = list(zip(specs, ids, strict=True)), store.disk, 1 + store.budget.limit // _BUDGET_A_HELPER
    count = min(CORES, store.threads, affordable, _MOST_PROCESSES, len(specs) // FILES_A_PROCESS)
    count = count if count > 1 and all(os.path.isfile(spec.path) for spec in specs) else 1
    if disk is not None:
        disk.recount()
    known: dict[str, Genes] = {}
    with ExitStack() as stack:
        helpers = [
            iter(()),
            *(_helper(stack, (jobs[first::count], runs, disk, store.budget.limit)) for first in range(1, count)),
        ]
        for number, job in enumerate(jobs):
            try:
                member = next(helpers[number % count], None) or open_member(*job, runs, disk, known, store.budget.limit)
            except Error as error:
                yield error
                continue
            for name, view in member.views.items():
                member.views[name] = view._replace(genes=known.setdefault(view.genes.digest, view.genes))
            yield member


def _helper(stack: ExitStack, task: object) -> Iterator[Member | None]:
    try:
        with tempfile.TemporaryFile() as file:
            pickle.dump(task, file)
            file.seek(0)
            command = [sys.executable, "-P", "-m", __name__]
            process = subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError:
        return iter(())
    stack.enter_context(process)
    stack.callback(process.kill)

    def members() -> Iterator[Member | None]:
        assert process.stdout is not None
        reader = pickle.Unpickler(process.stdout)
        with suppress(Exception):
            while True:
                yield reader.load()

    return members()


def _help() -> None:
    jobs, runs, disk, budget = pickle.load(sys.stdin.buffer)
    writer = pickle.Pickler(sys.stdout.buffer)  # It remembers what it has sent, so a gene list is sent once.
    known: dict[str, Genes] = {}
    for spec, source_id in jobs:
        member = None
        with suppress(Error, OSError):
            member = open_member(spec, source_id, runs, disk, known, budget) if is_hdf5(spec.path) else None
        writer.dump(member)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
