"""From a dataset's configuration to its open sources."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from cellfeed_proto.errors import DataError, Error, Unavailable, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset.harmonise import Harmoniser, unused_tables
from cellfeed_server.dataset.ids import path_ids, path_parts, shortest_ids
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.openers import open_members
from cellfeed_server.dataset.survey import sampled_runs
from cellfeed_server.dataset.unused_options import unused_dataset_options, unused_source_options
from cellfeed_server.sources.base import RNA
from cellfeed_server.sources.discovery.discover import expand, lacks_its_tables
from cellfeed_server.sources.discovery.files import Unserved
from cellfeed_server.sources.findings import Findings
from cellfeed_server.store.store import Store

_NAMED_FILES = 3


class _Listed(NamedTuple):
    spec: SourceSpec
    root: str  # Where `ids = "path"` counts from.
    is_named: bool  # By an entry of its own, and not found in a folder or by a glob.


class OpenedSources(NamedTuple):
    members: list[Member]
    skipped: list[Error]
    ids_that_grew: set[str]  # To tell sources of one name apart.
    runs: int  # Sampled in each.
    paths: set[str]  # Of the sources that were found, whether or not they are served.


def open_sources(
    name: str,
    config: DatasetConfig,
    store: Store,
    findings: Findings,
    advance: Callable[[int, int], None],
    keep_going: bool,
    only: set[str] | None,
) -> OpenedSources:
    """With `keep_going`, sources that do not open are skipped even without `skip_bad`, so that `inspect` can go on."""
    skipped: list[Error] = []

    def skip(error: Error) -> None:
        if not (config.skip_bad or keep_going):
            raise error
        findings.add(Finding("left_out", f"left out: {error}", subject=CELLS))
        skipped.append(error)

    listed, unserved = _list_sources(config, findings, skip)
    if only is not None:
        listed = [source for source in listed if source.spec.path in only]
        unserved = [file for file in unserved if file.path in only]
    specs = [source.spec for source in listed]
    ids = path_ids(specs, [source.root for source in listed]) if config.ids == "path" else shortest_ids(specs)
    ids_that_grew = {
        source
        for spec, source in zip(specs, ids, strict=True)
        if config.ids != "path" and not spec.id and "/" in source
    }
    harmoniser = Harmoniser(specs, config.relabel)
    found: dict[int, Member] = {}
    incomplete: list[Error] = []
    advance(0, len(specs))
    with closing(open_members(specs, ids, store)) as opened:
        for done, (number, member) in enumerate(opened, 1):
            if isinstance(member, DataError) and not listed[number].is_named and lacks_its_tables(specs[number]):
                incomplete.append(member)
            elif isinstance(member, Error):
                skip(member)
            else:
                try:
                    harmoniser.apply(member)
                    found[number] = member
                except Error as error:
                    skip(error)
            advance(done, len(specs))
    members = [found[number] for number in sorted(found)]
    if not members and (errors := skipped + incomplete):
        raise errors[0]
    if not members:
        raise Error(f"dataset {name!r} has no source that can be served; give it a path to one")
    _refuse_mixed_modalities(name, members)
    for finding in _unserved_data(unserved, incomplete):
        if config.skip_bad:
            finding = Finding("left_out", f"left out: {finding.cause}", subject=CELLS)
        findings.add(finding)
    for finding in (*unused_source_options(members), *unused_dataset_options(config), *unused_tables(members)):
        findings.add(finding)
    paths = {spec.path for spec in specs} | {file.path for file in unserved}
    return OpenedSources(members, skipped, ids_that_grew, sampled_runs(len(specs)), paths)


def _list_sources(
    config: DatasetConfig, findings: Findings, skip: Callable[[Error], None]
) -> tuple[list[_Listed], list[Unserved]]:
    """A folder or glob leaves out the sources that have entries of their own, so those may have their own options."""
    listed: list[_Listed] = []
    unserved: list[Unserved] = []
    for given, root in config.entries():
        try:
            specs = expand(given, findings, unserved)
        except (DataError, Unavailable) as error:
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


def _refuse_mixed_modalities(name: str, members: list[Member]) -> None:
    """Where nobody chose them, one source's proteins must not become another's genes."""
    mains = {main.lower(): m for m in members if (main := m.source.main_modality)}
    if len(mains) > 1 and any(m.spec.modality is None and main != RNA for main, m in mains.items()):
        found = some(f"{member.source.main_modality} in {member.id}" for member in mains.values())
        raise Error(f"dataset {name!r}: X would mix modalities ({found}); choose one with the option modality")
