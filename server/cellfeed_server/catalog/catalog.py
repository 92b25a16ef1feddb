"""From a dataset's configuration to the records of its sources, and their ids."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from cellfeed_proto.errors import DataError, Error, Unavailable
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_server.catalog.ids import SourceId, path_ids, path_parts, shortest_ids
from cellfeed_server.catalog.openers import open_records
from cellfeed_server.catalog.opening import resampled
from cellfeed_server.catalog.record import SourceRecord, SourceUse
from cellfeed_server.config.options import SourceSpec, on_hub
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.sources.discovery.discover import expand, lacks_its_tables
from cellfeed_server.sources.discovery.files import Unserved
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.storage.hosts import outwaiting
from cellfeed_server.store.store import Store

_NAMED_FILES = 3
Advance = Callable[[int, int], None]  # Takes the sources that are done, and their number.


class _Listed(NamedTuple):
    spec: SourceSpec
    root: str  # Where its id counts from.
    is_named: bool  # By an entry of its own, and not found in a folder or by a glob.


class Found(NamedTuple):
    """What a configuration's paths hold."""

    records: dict[SourceId, SourceRecord]  # In the order of their rows.
    findings: list[Finding]  # About what is not served.
    skipped: list[Error]
    incomplete: list[Error]  # Of matrices that lack their tables.
    paths: set[str]  # Of the sources, whether or not they are served.


class Catalog:
    """The sources of one dataset through all of its reloads. One that has not changed keeps its record."""

    def __init__(self, store: Store) -> None:
        self.usage = SourceUse()
        self._store = store
        self._records: WeakValueDictionary[tuple[str, int], SourceRecord] = WeakValueDictionary()

    def find(self, config: DatasetConfig, advance: Advance, skip_bad: bool, only: set[str] | None) -> Found:
        """With `only`, the config's other paths are passed over. Without `skip_bad`, it raises the first error.

        A fault that may pass is outwaited, and never skipped.
        """
        findings = Findings()
        skipped: list[Error] = []
        incomplete: list[Error] = []

        def skip(error: Error) -> None:
            if not skip_bad or isinstance(error, Unavailable):
                raise error
            skipped.append(error)

        listed, unserved = _list_sources(config, findings, skip)
        if only is not None:
            listed = [source for source in listed if source.spec.path in only]
            unserved = [file for file in unserved if file.path in only]
        specs = [source.spec for source in listed]
        ids = path_ids(specs, [source.root for source in listed]) if config.ids == "path" else shortest_ids(specs)
        records: dict[int, SourceRecord] = {}
        advance(0, len(specs))
        with closing(open_records(specs, self._store)) as opened:
            for done, (number, record) in enumerate(opened, 1):
                if isinstance(record, SourceRecord):
                    records[number] = self._adopt(record)
                elif isinstance(record, DataError) and _lacks_its_tables(listed[number]):
                    incomplete.append(record)
                else:
                    skip(record)
                advance(done, len(specs))
        for finding in _unserved_data(unserved, incomplete):
            findings.add(left_out(finding.cause) if config.skip_bad else finding)
        paths = {spec.path for spec in specs} | {file.path for file in unserved}
        return Found(
            {ids[number]: records[number] for number in sorted(records)}, list(findings), skipped, incomplete, paths
        )

    def sampled(self, record: SourceRecord, runs: int) -> SourceRecord:
        """Its record in a dataset where so many runs are sampled."""
        if record.runs == runs:
            return record
        return self._known_as(record, runs) or self._adopt(resampled(record, runs, self._store.disk))

    def _adopt(self, fresh: SourceRecord) -> SourceRecord:
        if (known := self._known_as(fresh, fresh.runs)) is not None:
            return known
        fresh.reader.report_to(self.usage)
        self._records[fresh.identity, fresh.runs] = fresh
        return fresh

    def _known_as(self, record: SourceRecord, runs: int) -> SourceRecord | None:
        """Specs may differ in their secrets, as when a URL is signed anew."""
        known = self._records.get((record.identity, runs))
        return known if known is not None and known.spec == record.spec else None


def _lacks_its_tables(source: _Listed) -> bool:
    return not source.is_named and outwaiting(partial(lacks_its_tables, source.spec))


def left_out(cause: object) -> Finding:
    return Finding("left_out", f"left out: {cause}", subject=CELLS)


def _list_sources(
    config: DatasetConfig, findings: Findings, skip: Callable[[Error], None]
) -> tuple[list[_Listed], list[Unserved]]:
    """A folder or glob leaves out the sources that have entries of their own, so those may have their own options."""
    listed: list[_Listed] = []
    unserved: list[Unserved] = []
    entries = config.entries()
    for given in (entry.spec for entry in entries if on_hub(entry.spec.path)):
        from cellfeed_server.sources.storage import hub

        with suppress(DataError):  # Expanding it says what is wrong.
            hub.look_again(given.path)
    for given, root in entries:
        try:
            specs = outwaiting(partial(expand, given, findings, unserved))
        except DataError as error:
            skip(error)
        else:
            is_named = len(specs) == 1 and path_parts(specs[0].path) == path_parts(given.path)
            listed += [_Listed(spec, root, is_named) for spec in specs]
    named = {tuple(path_parts(source.spec.path)) for source in listed if source.is_named}
    if named:
        listed = [source for source in listed if source.is_named or tuple(path_parts(source.spec.path)) not in named]
        unserved = [file for file in unserved if tuple(path_parts(file.path)) not in named]
    return listed, unserved


def _unserved_data(unserved: list[Unserved], incomplete: list[Error]) -> Iterator[Finding]:
    otherwise = "move it out of the folder, or set skip_bad"
    paths: dict[tuple[str, str], list[str]] = {}
    for file in unserved:
        paths.setdefault((file.cause, file.remedy), []).append(file.path)
    for (cause, remedy), alike in paths.items():
        more = f" (and {len(alike) - _NAMED_FILES:,} more)" if len(alike) > _NAMED_FILES else ""
        cause = f"the cells of {', '.join(alike[:_NAMED_FILES])}{more} are not served: {cause}"
        yield Finding("unserved_data", cause, f"{remedy}; or {otherwise}", CELLS)
    if incomplete:
        more = f" (and {len(incomplete) - 1:,} more)" if len(incomplete) > 1 else ""
        yield Finding("unserved_data", f"a matrix{more} is not served: {incomplete[0]}", f"or {otherwise}", CELLS)
