"""Sources' ids. Splits by cell, fingerprints and `feed_source` rest on them."""

import glob
import operator
import os
from collections import Counter, defaultdict
from itertools import takewhile
from typing import NamedTuple

from cellfeed_proto.errors import DataError, Error, nearest, short, some
from cellfeed_server.config.options import SourceSpec


class SourceId(NamedTuple):
    text: str
    grew: bool = False  # By folders, to tell it from a namesake. Another namesake may make it grow again.


def path_parts(path: str) -> list[str]:
    local = path.removeprefix("file://")
    return (path if "://" in local else os.path.abspath(os.path.expanduser(local))).strip("/").split("/")


def query_suffix(spec: SourceSpec) -> str:
    """What tells a URL from those that differ from it only in their query. It holds no secret."""
    return f"-{identity[:8]}" if (identity := spec.secrets.identity) else ""


def _suffixes(specs: list[SourceSpec]) -> list[str]:
    """Empty but for the sources that need one."""
    uses = Counter(spec.path for spec in specs if not spec.id)
    return [query_suffix(spec) if uses[spec.path] > 1 else "" for spec in specs]


def path_ids(specs: list[SourceSpec], roots: list[str]) -> list[SourceId]:
    """Each source's given id, or else its path from the PATH or the manifest's folder that it was found under."""
    return _told_apart(specs, [_depth_from(root, spec.path) for spec, root in zip(specs, roots, strict=True)])


def shortest_ids(specs: list[SourceSpec]) -> list[SourceId]:
    """Each source's given id, or else its name."""
    return _told_apart(specs, [1] * len(specs))


def _told_apart(specs: list[SourceSpec], least: list[int]) -> list[SourceId]:
    """Ids of so many parts of each path. Those that would be equal get as many more folders as make them unique."""
    parts = [path_parts(spec.path + suffix) for spec, suffix in zip(specs, _suffixes(specs), strict=True)]
    depths = list(least)
    while True:
        ids = [spec.id or "/".join(path[-depth:]) for spec, path, depth in zip(specs, parts, depths, strict=True)]
        clashing = _clashing(ids)
        if not clashing:
            return [SourceId(name, depth > first) for name, depth, first in zip(ids, depths, least, strict=True)]
        growing = [i for i in clashing if not specs[i].id and depths[i] < len(parts[i])]
        if not growing:
            first = specs[clashing[0]]
            raise Error(f"{first.path}: it or its id {ids[clashing[0]]!r} is listed twice; give each entry its own id")
        for i in growing:
            depths[i] += 1


def _depth_from(root: str, path: str) -> int:
    """A glob starts at its first pattern. A source that is the PATH itself has its name."""
    parts, base = path_parts(path), path_parts(root)
    if parts[: len(base)] != base:
        base = list(takewhile(lambda part: not glob.has_magic(part), base))
    shared = len(list(takewhile(bool, map(operator.eq, base, parts[:-1]))))
    return len(parts) - shared


def _clashing(ids: list[str]) -> list[int]:
    counts = Counter(ids)
    return [place for place, name in enumerate(ids) if counts[name] > 1]


class IdFinder:
    """Finds sources by their ids, or by the ids that they had when other sources or options were served."""

    def __init__(self, specs: dict[str, SourceSpec]) -> None:
        """`specs` is by id. A source's number is its place in it."""
        self._specs = specs
        self._numbers = {name: number for number, name in enumerate(specs)}
        self._endings: dict[int, dict[str, list[int]]] = {}  # By their number of parts.

    def one(self, name: str) -> int:
        if name in self._numbers:
            return self._numbers[name]
        if len(numbers := self.possible(name)) > 1:
            raise Error(f"the source {short(name)} may be {self.either(numbers)}; put the right one in sources=")
        return numbers[0]

    def possible(self, name: str) -> list[int]:
        """The source that has the id first, and then any others whose paths end in it."""
        depth = name.count("/") + 1
        if depth not in self._endings:
            endings = defaultdict(list)
            for number, spec in enumerate(self._specs.values()):
                for suffix in () if spec.id else {"", query_suffix(spec)}:
                    endings["/".join(path_parts(spec.path + suffix)[-depth:])].append(number)
            self._endings[depth] = endings
        numbers = [self._numbers[name]] if name in self._numbers else []
        numbers += self._endings[depth].get(name, ())
        if not numbers:
            remedy = f"serve it again if it was removed, or {nearest(name, self._numbers)}"
            raise DataError(f"the source {short(name)} is not served; {remedy}")
        return list(dict.fromkeys(numbers))

    def has(self, name: str) -> int | None:
        return self._numbers.get(name)

    def either(self, numbers: list[int]) -> str:
        ids = list(self._specs)
        return f"any of {some(ids[number] for number in numbers)}"
