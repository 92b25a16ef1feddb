"""What is served under one name: the dataset that its config gives now, and the earlier ones that jobs keep to.

All of them are made by the same call, from members. This module does the reading that comes before that.
"""

import math
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from cellfeed_proto.errors import DataError, Error, nearest, short, some
from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_server import host_memory
from cellfeed_server.catalog.catalog import Advance, Catalog, Found, left_out
from cellfeed_server.catalog.ids import SourceId, shortest_ids
from cellfeed_server.catalog.names import read_gene_map, read_label_map
from cellfeed_server.catalog.survey import FEWEST_RUNS, sampled_runs
from cellfeed_server.config.settings import DatasetConfig, JoinedTable
from cellfeed_server.dataset import columns
from cellfeed_server.dataset.annotations import Annotations
from cellfeed_server.dataset.dataset import MARK, Dataset, Mark, Parts, sampled_identity
from cellfeed_server.dataset.joins import JoinColumn, join_table
from cellfeed_server.dataset.members import Harmoniser, Member
from cellfeed_server.dataset.obs import BUILT_IN, NAME, SOURCE
from cellfeed_server.dataset.options import unused_options
from cellfeed_server.dataset.packings import KnownPackings
from cellfeed_server.dataset.tracks import Caches
from cellfeed_server.migrations import had_names_for_ids, id_in_its_job
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import RNA, changed
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Tally, Track
from cellfeed_server.work import Work

IDLE_SECONDS = 120.0  # Long enough to span a job's validation between two epochs.
ABOUT_OTHER_FILES = ("left_out", "unserved_data")  # Findings that do not concern a query that names its sources.
_MOST_IDLE = 32
_MOST_KEPT_SHARE_OF_HOST = 0.25
_NOT_OPTIONS = {"paths", "manifest", "sources", "skip_bad", "ids"}


@dataclass(eq=False)
class _Earlier:
    dataset: Dataset
    key: str
    used: float = field(default_factory=time.monotonic)
    swept: float = -math.inf
    tracks: list[Track] = field(default_factory=list)  # Kept, with their pages, once it has let go of its results.


@dataclass(eq=False)
class _Kept:
    """The parts of a dataset of some sources."""

    parts: Parts
    key: str

    @property
    def nbytes(self) -> int:
        return 500 * len(self.parts.members) + sum(table.rows.nbytes for table in self.parts.tables)


def serve(name: str, config: DatasetConfig, store: Store, advance: Advance, keep_going: bool = False) -> "Served":
    """Opens a dataset's sources. The last two are as for `Served.open`."""
    catalog = Catalog(store)
    most_kept = int(host_memory.limit() * _MOST_KEPT_SHARE_OF_HOST)
    served = Served(name, catalog, Caches(store, catalog.usage, Tally(), KnownPackings(name, store), most_kept))
    served.open(config, advance, keep_going)
    return served


class Served:
    """Make one with `serve`. Any thread may call."""

    dataset: Dataset
    config: DatasetConfig
    skipped: list[Error]  # Why each source that is left out did not open.

    def __init__(self, name: str, catalog: Catalog, caches: Caches) -> None:
        self.name = name
        self.caches = caches
        self._catalog = catalog
        self._key: str | None = None
        self._paths: set[str] = set()
        self._earlier: list[_Earlier] = []
        self._lock = threading.Lock()
        self._opening = threading.Lock()

    def open(self, config: DatasetConfig, advance: Advance, keep_going: bool = False) -> bool:
        """Serves what the config gives now, and is true if that is another dataset. If it raises, nothing changes.

        With `keep_going`, sources that do not open are skipped even without `skip_bad`, so that `inspect` can go on.
        """
        with self._opening:
            return self._serve(config, *self._read(config, advance, config.skip_bad or keep_going, None))

    @property
    def touched(self) -> bool:
        """Whether it must be reopened before it serves again."""
        return self.caches.usage.touched

    def reopen(self) -> bool:
        """If it is `touched`, serves the same sources afresh, and is true. Only `open` brings other data."""
        if not self.touched:
            return False
        with self._opening:
            if not self.touched:
                return False
            dataset, found = self._read(self.config, lambda done, total: None, self.config.skip_bad, self._paths)
            contents = {member.id: _content(member) for member in dataset.members}
            for member in self.dataset.members:
                with naming(member.id):
                    if contents.get(member.id) != _content(member):
                        raise changed("was changed or replaced")
            for before, now in zip(self.dataset.parts.tables, dataset.parts.tables, strict=True):
                with naming(before.name):
                    if not before.gives_the_same_as(now):
                        raise changed("was changed or replaced")
            return self._serve(self.config, dataset, found)

    def _read(
        self, config: DatasetConfig, advance: Advance, skip_bad: bool, only: set[str] | None
    ) -> tuple[Dataset, Found]:
        gene_maps = dict.fromkeys(entry.spec.gene_map for entry in config.entries())
        harmoniser = Harmoniser(
            {path: read_gene_map(path) for path in gene_maps if path},
            {column: read_label_map(path) for column, path in config.relabel.items()},
        )
        found = self._catalog.find(config, advance, skip_bad, only)
        members = []
        for source_id, record in found.records.items():
            try:
                members.append(harmoniser.member(source_id, record))
            except Error as error:
                if not skip_bad:
                    raise
                found.skipped.append(error)
        if not members and (errors := found.skipped + found.incomplete):
            raise errors[0]
        if not members:
            raise Error(f"dataset {self.name!r} has no source that can be served; give it a path to one")
        _refuse_mixed_modalities(self.name, members)
        parts = Parts(self.name, config, members, [], [*map(left_out, found.skipped), *found.findings])
        for entry in config.obs_file:
            parts = self._with_table(parts, entry)
        names = Dataset(parts, self.caches).obs.names if config.relabel else []
        findings = [*parts.findings, *unused_options(config, members, names)]
        dataset = Dataset(parts._replace(findings=list(dict.fromkeys(findings))), self.caches, just_opened=True)
        _refuse_no_genes(dataset)
        return dataset, found

    def _with_table(self, parts: Parts, entry: JoinedTable) -> Parts:
        """If no source has the column that it is joined on, no cell has a row."""
        so_far = Dataset(parts, self.caches)
        findings = list(parts.findings)
        on = entry.on
        if on == NAME:
            column = None
        elif on == SOURCE or on in so_far.obs.names:
            column = JoinColumn(on, so_far.labels(on, None, Work()))
        else:
            column = JoinColumn(on, columns.join(on, [so_far.n_cells]))
            cause = f"no source has the column {on!r} to join on"
            findings.append(Finding("unused_option", cause, nearest(on, so_far.obs.names), CELLS))
        taken = {Subject("column", name) for name in (*so_far.obs.names, *BUILT_IN)}
        taken |= {Subject("obsm", name) for name in so_far.obsm_names}
        table = join_table(entry, parts.config.obs_key, parts.members, taken, column, self._has_mark)
        return parts._replace(tables=[*parts.tables, table], findings=[*findings, *table.findings])

    def _has_mark(self, member: Member, packed: bytes) -> bool:
        (mark,) = _unpacked(packed, 1)
        return Mark.of(self._sampled(member, mark.runs)).content == mark.content

    def _serve(self, config: DatasetConfig, dataset: Dataset, found: Found) -> bool:
        key = _key(dataset.parts)
        if (disk := self.caches.store.disk) is not None:
            disk.drop_stale(list(dataset.versions))
        with self._lock:
            self.config = config
            self.skipped = found.skipped
            self._paths = found.paths
            self.caches.usage.touched = False
            if key == self._key and dataset.findings == self.dataset.findings:
                return False
            if self._key is not None:
                self._earlier.append(_Earlier(self.dataset, self._key))
            self.dataset = dataset
            self._key = key
        return True

    def keeping_to(self, whole: Dataset, ids: Sequence[str], marks: bytes, work: Work) -> Dataset:
        """Some of the sources of `whole`, which is or was `dataset`, as they would be if they were served alone.

        With marks, they get the ids and samples that they had when the marks were made. So a job that began before
        sources were added gets the very dataset that it began with, and all that was built and cached for it.
        """

        def choose() -> _Kept:
            parts = _some_of(whole, self._chosen(whole, ids, marks, work))
            return _Kept(parts, _key(parts))

        kept = whole.results.get(("kept", digest(marks, repr(list(ids)))), choose, work)
        with self._lock:
            if kept.key == self._key:
                return self.dataset
            earlier = next((one for one in self._earlier if one.key == kept.key), None)
            if earlier is None:
                earlier = _Earlier(Dataset(kept.parts, self.caches), kept.key)
                self._earlier.append(earlier)
            earlier.used = time.monotonic()
        _refuse_no_genes(earlier.dataset)
        return earlier.dataset

    def _chosen(self, whole: Dataset, ids: Sequence[str], packed: bytes, work: Work) -> dict[int, Member]:
        """By their ascending numbers in `whole`."""
        marks = _unpacked(packed, len(ids)) if packed else None
        runs = marks[0].runs if marks else sampled_runs(len(ids))
        found: dict[int, Member] = {}
        for place, name in enumerate(ids):
            work.advance(place, len(ids))
            if marks is None:
                number = whole.ids.one(name)
                member = self._sampled(whole.members[number], runs)
            else:
                number, member = self._marked(whole, name, marks[place])
                member = _known_as(member, SourceId(id_in_its_job(name, marks[place].folders)))
            if number in found:
                raise Error(f"sources= lists {short(whole.members[number].id)} twice; list each source once")
            found[number] = member
        found = dict(sorted(found.items()))
        if marks is None and had_names_for_ids(self.config.model_dump(include={"ids"}, exclude_unset=True)):
            short_ids = shortest_ids([member.spec for member in found.values()])
            found = {number: _known_as(found[number], name) for number, name in zip(found, short_ids, strict=True)}
        if len({member.id for member in found.values()}) < len(found):
            raise Error('sources= gives two sources one id; pass state["sources"] whole, or a list of ids')
        return found

    def _marked(self, whole: Dataset, name: str, mark: Mark) -> tuple[int, Member]:
        def fitting(numbers: list[int]) -> dict[int, Member]:
            sized = (number for number in numbers if whole.members[number].n_cells & 0xFFFF == mark.cells)
            sampled = {number: self._sampled(whole.members[number], mark.runs) for number in sized}
            return {number: member for number, member in sampled.items() if Mark.of(member).content == mark.content}

        exact = whole.ids.has(name)
        found = fitting([] if exact is None else [exact]) or fitting(whole.ids.possible(name))
        if not found:
            raise DataError(
                f"its source {short(name)} changed since the job began; "
                "serve the same data again, or create the RemoteDataset anew"
            )
        if len({_content(member) for member in found.values()}) > 1:
            raise DataError(
                f"the job's source {short(name)} may be {whole.ids.either(list(found))}, whose sampled rows are equal; "
                "give the right one's id, with those of the job's other sources, as sources=dict.fromkeys(ids)"
            )
        return next(iter(found.items()))

    def _sampled(self, member: Member, runs: int) -> Member:
        if member.record.runs == runs:
            return member
        with member.reading():
            record = self._catalog.sampled(member.record, runs)
        matrices = {name: view._replace(genes=member.matrices[name].genes) for name, view in record.matrices.items()}
        return replace(member, record=record, matrices=matrices)

    def drop_idle(self, streamed: Collection[Dataset], now: float) -> bool:
        """Lets go of the earlier datasets that nobody uses, but for pages that may yet be lent. True if any is gone."""
        store = self.caches.store
        with self._lock:
            for one in self._earlier:
                if one.dataset in streamed:
                    one.used = now
            idle = sorted((one for one in self._earlier if one.used < now), key=lambda one: -one.used)
        gone = idle[_MOST_IDLE:]
        for one in idle[:_MOST_IDLE]:
            if one.dataset.versions.isdisjoint(self.dataset.versions):
                gone.append(one)
            elif now - max(one.used, one.swept) > IDLE_SECONDS:
                one.swept = now
                for track in one.dataset.every_track():
                    store.drop_copied(track)
                one.tracks = [track for track in one.dataset.every_track() if store.has_pages(track)]
                while one.dataset.results.free_one():
                    pass
                if not one.tracks:
                    gone.append(one)
        with self._lock:
            self._earlier = [one for one in self._earlier if one not in gone]
        for one in gone:
            store.forget(one.dataset.every_track())
        return bool(gone)

    def every_track(self) -> list[Track]:
        datasets = [self.dataset, *(one.dataset for one in self._earlier)]
        return [track for dataset in datasets for track in dataset.every_track()]


def _key(parts: Parts) -> str:
    """Equal for parts that make the same dataset of the very same records, for as long as those are alive."""
    config = parts.config
    options = config.model_dump(exclude=_NOT_OPTIONS, exclude_unset=True)
    findings = [finding for finding in parts.findings if finding.is_refusal and finding.code not in ABOUT_OTHER_FILES]
    members = (f"{member.id} {member.id_grew} {member.version} {id(member.record)}" for member in parts.members)
    return digest(repr((options, findings)), *members, *(table.version for table in parts.tables))


def _content(member: Member) -> str:
    """Differs after a change to what it serves, and not when its files are only touched."""
    return digest(member.record.content, *sampled_identity(member), *member.obs_changes)


def _known_as(member: Member, name: SourceId) -> Member:
    return member if name.text == member.id else replace(member, id=name.text, id_grew=name.grew)


def _some_of(whole: Dataset, members: dict[int, Member]) -> Parts:
    spans = [slice(*whole.starts[number : number + 2].tolist()) for number in members]
    tables: list[Annotations] = [table.of_cells(spans) for table in whole.parts.tables]
    return whole.parts._replace(members=list(members.values()), tables=tables, is_whole=False)


def _unpacked(packed: bytes, count: int) -> list[Mark]:
    marks = list(map(Mark._make, MARK.iter_unpack(packed))) if len(packed) == count * MARK.size else []
    runs = {mark.runs for mark in marks}
    if len(runs) != 1 or not FEWEST_RUNS <= min(runs) <= sampled_runs(count):
        raise Error('the marks of sources= are damaged; pass state["sources"] whole, or a list of ids')
    return marks


def _refuse_no_genes(dataset: Dataset) -> None:
    if "X" in dataset.layers and len(dataset.layers["X"].axis.stored) and not dataset.n_genes:
        raise Error(f"dataset {dataset.name!r}: no gene is in every source; set gene_key, or join by union")


def _refuse_mixed_modalities(name: str, members: list[Member]) -> None:
    """Where nobody chose them, one source's proteins must not become another's genes."""
    mains = {main.lower(): member for member in members if (main := member.facts.main_modality)}
    if len(mains) > 1 and any(member.spec.modality is None and main != RNA for main, member in mains.items()):
        found = some(f"{member.facts.main_modality} in {member.id}" for member in mains.values())
        raise Error(f"dataset {name!r}: X would mix modalities ({found}); choose one with the option modality")
