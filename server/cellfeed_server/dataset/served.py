"""Datasets of some of a served dataset's sources. They are a cache: any request can make its own again."""

import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cellfeed_proto.keyed import digest
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import ObsTable
from cellfeed_server.dataset.obs_file_part import ObsFilePart
from cellfeed_server.dataset.source_choice import Choice, choose_sources
from cellfeed_server.sources.findings import Findings
from cellfeed_server.work import POLL_SECONDS, Work

IDLE_SECONDS = 120.0  # Long enough to span a job's validation between two epochs.
_MOST_IDLE = 32


class SourceSubset(Dataset):
    """It shares the served dataset's open sources, joined tables and counters."""

    def __init__(self, served: Dataset, choice: Choice) -> None:
        self.name, self.config, self.store, self.findings = served.name, served.config, served.store, Findings()
        self._whole, self._numbers, self.tally = served, choice.numbers, served.tally
        self.members, self.runs, self.skipped = choice.members, choice.runs, []
        originals = [served.members[number].id for number in choice.numbers]
        pairs = list(zip(self.members, originals, strict=True))
        self.served_ids = {member.id: name for member, name in pairs if name.endswith(f"/{member.id}")}
        self.ids_that_grew = {member.id for member, name in pairs if name in served.ids_that_grew and "/" in member.id}
        for finding in served.findings:
            if finding.code != "left_out":  # That is not among the sources that were asked for.
                self.findings.add(finding)
        self._assemble(f"{self.name} {digest(repr(originals))}")

    def _make_obs(self) -> ObsTable:
        config = self.config.model_copy(update={"obs_file": []})
        obs = ObsTable(self.members, config, self.findings, self.results, self.row_sums, self.remembered)
        tables = self.served.obs.annotations
        parts = {table: ObsFilePart(table, self.served.starts, self._numbers) for table in set(tables.values())}
        obs.add_tables({column: parts[table] for column, table in tables.items()})
        return obs


@dataclass
class _Entry:
    building: threading.Lock = field(default_factory=threading.Lock)
    dataset: Dataset | None = None
    used: float = field(default_factory=time.monotonic)


class SourceSubsets:
    """Any thread may call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[tuple[Dataset, str], _Entry] = {}

    def get(self, served: Dataset, names: Sequence[str], marks: bytes, work: Work) -> Dataset:
        """Callers that want one subset at the same time build it once."""
        key = served, digest(marks, repr(names))
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            entry.used = time.monotonic()
        while not entry.building.acquire(timeout=POLL_SECONDS):
            work.check()
        try:
            if entry.dataset is None:
                self._fill(entry, served, choose_sources(served, names, marks, work))
            assert entry.dataset is not None
            return entry.dataset
        finally:
            entry.building.release()

    def _fill(self, entry: _Entry, served: Dataset, choice: Choice) -> None:
        """Lists that are spelled differently may still choose the same."""
        ids = [member.id for member in choice.members]
        if choice.runs == served.runs and ids == [member.id for member in served.members]:
            entry.dataset = served
            return
        built = SourceSubset(served, choice)
        with self._lock:
            others = (other.dataset for (whole, _), other in self._entries.items() if whole is served)
            alike = (one for one in others if one and (one.version, one.runs) == (built.version, built.runs))
            entry.dataset = next(alike, built)

    def drop_idle(self, streamed: Collection[Dataset], served: Collection[Dataset], now: float) -> list[Dataset]:
        """Gives the subsets that are now gone."""
        with self._lock:
            before = {entry.dataset for entry in self._entries.values()}
            for entry in self._entries.values():
                if entry.dataset in streamed or entry.building.locked():
                    entry.used = now
            ages = {key: now - entry.used for key, entry in self._entries.items() if entry.used < now}
            idle = sorted(ages, key=ages.__getitem__)
            stale = [key for key in idle if ages[key] > IDLE_SECONDS]
            for key in {*stale, *idle[_MOST_IDLE:], *(key for key in self._entries if key[0] not in served)}:
                del self._entries[key]
            gone = before - {entry.dataset for entry in self._entries.values()}
        return [dataset for dataset in gone if isinstance(dataset, SourceSubset)]
