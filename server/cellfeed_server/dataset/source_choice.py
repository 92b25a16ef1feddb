"""Finds the sources that a query lists, and makes them what they would be if they were served alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cellfeed_proto.errors import DataError, Error, nearest, short, some
from cellfeed_server.catalog.ids import path_parts, query_suffix, shortest_ids
from cellfeed_server.catalog.opening import Member, open_member
from cellfeed_server.catalog.survey import sampled_runs
from cellfeed_server.dataset import marks
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.work import Work


class Choice(NamedTuple):
    numbers: list[int]  # Of the served dataset's members, ascending.
    members: list[Member]
    runs: int


def choose_sources(served: Dataset, names: Sequence[str], packed_marks: bytes, work: Work) -> Choice:
    """With marks, the sources get the ids and samples that they had when the marks were made."""
    known = marks.unpack(packed_marks, len(names)) if packed_marks else None
    finder = _Finder(served, known[0].runs if known else sampled_runs(len(names)))
    found: dict[int, str] = {}
    for place, name in enumerate(names):
        work.advance(place, len(names))
        number = finder.by_mark(name, known[place]) if known else finder.by_name(name)
        if number in found:
            raise Error(f"sources= lists {short(served.members[number].id)} twice; list each source once")
        found[number] = name.split("/", known[place].folders)[-1] if known else served.members[number].id
    numbers = sorted(found)
    ids = [found[number] for number in numbers]
    if not known and served.config.ids != "path":
        ids = shortest_ids([served.members[number].spec for number in numbers])
    if len(set(ids)) < len(ids):
        raise Error('sources= gives two sources one id; pass state["sources"] whole, or a list of ids')
    members = [replace(finder.sampled(number), id=name) for number, name in zip(numbers, ids, strict=True)]
    return Choice(numbers, members, finder.runs)


class _Finder:
    """An id grows by folders when another file of its name is served, so an earlier id is the end of a path."""

    def __init__(self, served: Dataset, runs: int) -> None:
        self._served, self.runs = served, runs
        self._numbers = {member.id: number for number, member in enumerate(served.members)}
        self._endings: dict[int, dict[str, list[int]]] = {}  # By their number of parts.
        self._sampled: dict[int, Member] = {}

    def by_name(self, name: str) -> int:
        if name in self._numbers:
            return self._numbers[name]
        if len(numbers := self._ending_in(name)) > 1:
            raise Error(f"the source {short(name)} may be {self._either(numbers)}; put the right one in sources=")
        return numbers[0]

    def by_mark(self, name: str, mark: marks.Mark) -> int:
        if name in self._numbers and self._fits(self._numbers[name], mark):
            return self._numbers[name]
        numbers = [number for number in self._ending_in(name) if self._fits(number, mark)]
        if not numbers:
            raise DataError(
                f"its source {short(name)} changed since the job began; "
                "serve the same data again, or create the RemoteDataset anew"
            )
        if len({self._served.members[number].version for number in numbers}) > 1:
            raise DataError(
                f"the job's source {short(name)} may be {self._either(numbers)}, whose sampled rows are equal; "
                "list the right one's id, with those of the job's other sources, in sources="
            )
        return numbers[0]

    def _either(self, numbers: list[int]) -> str:
        return f"any of {some(self._served.members[number].id for number in numbers)}"

    def _fits(self, number: int, mark: marks.Mark) -> bool:
        if marks.cells_mark(self._served.members[number]) != mark.cells:
            return False
        return marks.content_mark(self.sampled(number)) == mark.content

    def _ending_in(self, name: str) -> list[int]:
        depth = name.count("/") + 1
        if depth not in self._endings:
            self._endings[depth] = defaultdict(list)
            for number, member in enumerate(self._served.members):
                for suffix in () if member.spec.id else {"", query_suffix(member.spec)}:
                    self._endings[depth]["/".join(path_parts(member.spec.path + suffix)[-depth:])].append(number)
        if numbers := self._endings[depth].get(name):
            return numbers
        if name in self._numbers:
            return [self._numbers[name]]
        raise DataError(
            f"the source {short(name)} is not served; serve it again if it was removed, "
            f"or {nearest(name, self._numbers)}"
        )

    def sampled(self, number: int) -> Member:
        """The open source is shared. Only its samples, which depend on the number of sources, are taken anew."""
        if number not in self._sampled:
            member, store = self._served.as_stored(self._served.members[number]), self._served.store
            if self.runs != self._served.runs:
                with member.reading():
                    fresh = open_member(member.spec, member.id, self.runs, store.disk, {}, store.budget.limit)
                    member.check()
                    views = {
                        name: view._replace(sample=fresh.views[name].sample) for name, view in member.views.items()
                    }
                member = replace(member, views=views, names_digest=fresh.names_digest)
            self._sampled[number] = member
        return self._sampled[number]
