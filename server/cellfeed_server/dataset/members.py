"""Applies `gene_map`, `rename`, `constants` and `relabel` to members that are already open.

So what opening learns, and the disk cache remembers, is the same with and without them.
"""

from collections.abc import Iterator

from cellfeed_proto.errors import nearest
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.keyed import digest
from cellfeed_server.catalog.opening import Member
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.gene_map import GeneMap
from cellfeed_server.dataset.harmonised_obs import HarmonisedObs, stored_names
from cellfeed_server.dataset.label_map import LabelMap
from cellfeed_server.dataset.matches import Match, match_of
from cellfeed_server.naming import naming


class Harmoniser:
    """For one opening of one dataset. It reads each table once."""

    def __init__(self, specs: list[SourceSpec], relabel: dict[str, str]) -> None:
        self._gene_maps = {path: GeneMap(path) for path in dict.fromkeys(spec.gene_map for spec in specs) if path}
        self._relabel = {column: LabelMap(path) for column, path in relabel.items()}
        self._names: dict[str, dict[str, str | None]] = {}  # Sources with the same columns share them.

    def apply(self, member: Member) -> None:
        spec = member.spec
        if spec.gene_map:
            member.gene_map = table = self._gene_maps[spec.gene_map]
            with naming(spec.path):
                for name, view in member.views.items():
                    member.views[name] = view._replace(genes=table.apply(view.genes))
            member.version = digest(member.version, table.digest)
        if spec.rename or spec.constants or self._relabel:
            stored = member.source.obs
            if (key := repr((stored.columns, spec.rename, list(spec.constants)))) not in self._names:
                with naming(spec.path):
                    self._names[key] = stored_names(stored.columns, spec)
            member.source.obs = HarmonisedObs(stored, self._names[key], spec, self._relabel)
            member.relabel = self._relabel
            member.version = digest(member.version, *member.obs_changes)


def unused_tables(members: list[Member]) -> Iterator[Finding]:
    """A table or a name that several sources share is of use if it matches in one of them."""
    for table in _users_of_gene_maps(members):
        yield from table.findings()
    for old, users in _users_of_renames(members).items():
        if not any(old in _stored_columns(member) for member in users):
            stored = dict.fromkeys(column for member in users for column in _stored_columns(member))
            cause = f"rename finds no stored column {old!r}"
            yield Finding("unused_option", cause, nearest(old, stored), CELLS)


def source_matches(members: list[Member]) -> Iterator[Match]:
    """What the options of sources matched."""
    for table, users in _users_of_gene_maps(members).items():
        yield from table.matches()
        untouched = [m.id for m in users if not any(table.touched(view.genes) for view in m.views.values())]
        yield match_of(f"gene_map {table.name}", "sources", len(users), untouched)
    for old, users in _users_of_renames(members).items():
        yield match_of(f"rename {old}", "sources", len(users), [m.id for m in users if old not in _stored_columns(m)])
    for name in dict.fromkeys(name for member in members for name in member.spec.constants):
        without = [member.id for member in members if name not in member.spec.constants]
        yield match_of(f"constants {name}", "sources", len(members), without)


def _stored_columns(member: Member) -> list[str]:
    obs = member.source.obs
    return (obs.stored if isinstance(obs, HarmonisedObs) else obs).columns


def _users_of_gene_maps(members: list[Member]) -> dict[GeneMap, list[Member]]:
    users: dict[GeneMap, list[Member]] = {}
    for member in members:
        if member.gene_map is not None:
            users.setdefault(member.gene_map, []).append(member)
    return users


def _users_of_renames(members: list[Member]) -> dict[str, list[Member]]:
    users: dict[str, list[Member]] = {}
    for member in members:
        for old in member.spec.rename:
            users.setdefault(old, []).append(member)
    return users
