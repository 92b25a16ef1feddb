"""From a dataset's configuration to its open sources."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from cellfeed_proto.errors import DataError, Error, Unavailable, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset.harmonise import Harmoniser, find_unused_tables
from cellfeed_server.dataset.ids import path_ids, shortest_ids
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.openers import open_members
from cellfeed_server.dataset.survey import sampled_runs
from cellfeed_server.sources.base import RNA
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.findings import Findings
from cellfeed_server.store.store import Store


class OpenedSources(NamedTuple):
    members: list[Member]
    skipped: list[Error]
    ids_that_grew: set[str]  # To tell sources of one name apart.
    runs: int  # Sampled in each.
    paths: set[str]  # Of the sources that were found, whether or not they are served.


def open_sources(
    name: str, config: DatasetConfig, store: Store, findings: Findings, advance: Callable[[int, int], None],
    only: set[str] | None,
) -> OpenedSources:  # fmt: skip
    skipped: list[Error] = []

    def skip(error: Error) -> None:
        if not config.skip_bad:
            raise error
        findings.add(Finding("left_out", f"skip_bad left out {error}", subject=CELLS))
        skipped.append(error)

    specs, roots, entries = [], list[str](), list[range]()
    for given, root in config.entries():
        try:
            specs += [spec for spec in expand(given, findings) if only is None or spec.path in only]
        except (DataError, Unavailable) as error:
            skip(error)
        entries.append(range(len(roots), len(specs)))
        roots += [root] * (len(specs) - len(roots))
    ids = path_ids(specs, roots) if config.ids == "path" else shortest_ids(specs)
    ids_that_grew = {
        source
        for spec, source in zip(specs, ids, strict=True)
        if config.ids != "path" and not spec.id and "/" in source
    }
    harmoniser = Harmoniser(specs, config.relabel)
    found: dict[int, Member] = {}
    advance(0, len(specs))
    with closing(open_members(specs, ids, store)) as opened:
        for done, (number, member) in enumerate(opened, 1):
            try:
                if isinstance(member, Error):
                    raise member
                harmoniser.apply(member)
                found[number] = member
            except Error as error:
                skip(error)
            advance(done, len(specs))
    members = [
        member for entry in entries for member in _older_first([found[n] for n in entry if n in found], findings)
    ]
    if not members and skipped:
        raise skipped[0]
    if not members:
        raise Error(f"dataset {name!r} has no source that can be served; give it a path to one")
    _refuse_mixed_modalities(name, members)
    _note_unused_options(members, config, findings)
    find_unused_tables(members, findings)
    return OpenedSources(members, skipped, ids_that_grew, sampled_runs(len(specs)), {spec.path for spec in specs})


def _older_first(members: list[Member], findings: Findings) -> list[Member]:
    """Of one folder or glob. As with every newer format, MuData is served only where no older one is."""
    older = [member for member in members if member.source.modalities is None]
    if older and len(older) < len(members):
        paths = some(member.spec.path for member in members if member.source.modalities is not None)
        findings.add(Finding("left_out", f"passed over {paths} (MuData, beside sources of another format)"))
    return older or members


def _refuse_mixed_modalities(name: str, members: list[Member]) -> None:
    """Where nobody chose them, one source's proteins must not become another's genes."""
    mains = {main.lower(): m for m in members if (main := m.source.main_modality)}
    if len(mains) > 1 and any(m.spec.modality is None and main != RNA for main, m in mains.items()):
        found = some(f"{member.source.main_modality} in {member.id}" for member in mains.values())
        raise Error(f"dataset {name!r}: X would mix modalities ({found}); choose one with the option modality")


def _note_unused_options(members: list[Member], config: DatasetConfig, findings: Findings) -> None:
    """An option that several sources share is of use if it applies to one of them."""
    unused: dict[tuple[str, str], list[Member]] = {}
    for member in members:
        for option in sorted(member.unused_options):
            unused.setdefault((option, _setting(member, option)), []).append(member)
    for (option, setting), ignoring in unused.items():
        if len(ignoring) == sum(_setting(member, option) == setting for member in members):
            ids = tuple(member.id for member in ignoring)
            findings.add(Finding("unused_option", f"the option {option} does nothing", "leave it out", CELLS, ids))
    if config.obs_key is not None and not config.obs_file:
        cause = "the option obs_key does nothing without obs_file"
        findings.add(Finding("unused_option", cause, "give a table, or leave it out", CELLS))


def _setting(member: Member, option: str) -> str:
    return repr(getattr(member.spec, option.split()[0]))
