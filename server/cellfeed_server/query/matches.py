"""What each harmonising option of a dataset matched, and what it did not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from cellfeed_proto.findings import Finding
from cellfeed_server.catalog.opening import Member
from cellfeed_server.dataset.ahead import in_order
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.harmonised_obs import HarmonisedObs
from cellfeed_server.dataset.label_map import LabelMap
from cellfeed_server.dataset.matches import Match
from cellfeed_server.dataset.members import source_matches
from cellfeed_server.work import Work, slabs


@dataclass(eq=False)
class _OldLabels:
    labels: list[str]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.labels))


def matches(dataset: Dataset) -> Iterator[Match]:
    yield from source_matches(dataset.members)
    for name, table in dataset.members[0].relabel.items():
        yield from table.matches(name, _old_labels(dataset, name, Work()))
    for annotations in dict.fromkeys(dataset.obs.annotations.values()):
        yield from annotations.matches


def unused_relabels(dataset: Dataset, columns: Iterable[str], work: Work) -> Iterator[Finding]:
    """For a query that has read these columns. A table is of use if it matches in any source that is served."""
    for name in columns:
        table = dataset.members[0].relabel.get(name)
        if table is not None and not table.has_matched and name in dataset.obs.names:
            yield from table.findings(name, _old_labels(dataset.served, name, work))


def _old_labels(dataset: Dataset, name: str, work: Work) -> list[str]:
    find = partial(_find_old_labels, dataset, name, dataset.members[0].relabel[name])
    return dataset.results.get(("old labels", name), find, work).labels


def _find_old_labels(dataset: Dataset, name: str, table: LabelMap) -> _OldLabels:
    if name in dataset.obs.annotations:
        return _OldLabels(sorted(set(table.labels_in(dataset.obs.annotations[name].before_relabelling[name]))))

    def of_member(member: Member) -> set[str]:
        obs = member.source.obs
        assert isinstance(obs, HarmonisedObs)
        with member.reading():
            parts = (obs.before_relabelling(name, slab.start, slab.stop).array for slab in slabs(member.n_cells))
            return {label for part in parts for label in table.labels_in(part)}

    def find() -> list[str]:
        holders = (member for member in dataset.members if name in member.source.obs.columns)
        found = in_order((member.source.remote, partial(of_member, member)) for member in holders)
        return sorted({label for labels in found for label in labels})

    return _OldLabels(find() if dataset.remembered is None else dataset.remembered.facts(f"old labels {name}", find))
