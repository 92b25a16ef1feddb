"""Sources' ids. Splits by cell, fingerprints and `feed_source` rest on them."""

import glob
import operator
import os
from collections import Counter
from itertools import takewhile

from cellfeed_proto.errors import Error
from cellfeed_server.config.options import SourceSpec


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


def shortest_ids(specs: list[SourceSpec]) -> list[str]:
    """Each source's given id, or else its name with as much of its folder as makes it unique."""
    parts = [path_parts(spec.path + suffix) for spec, suffix in zip(specs, _suffixes(specs), strict=True)]
    depths = [1] * len(specs)
    while True:
        ids = [spec.id or "/".join(path[-depth:]) for spec, path, depth in zip(specs, parts, depths, strict=True)]
        clashing = _clashing(ids)
        if not clashing:
            return ids
        growing = [i for i in clashing if not specs[i].id and depths[i] < len(parts[i])]
        if not growing:
            first = specs[clashing[0]]
            raise Error(f"{first.path}: it or its id {ids[clashing[0]]!r} is listed twice; give each entry its own id")
        for i in growing:
            depths[i] += 1


def path_ids(specs: list[SourceSpec], given: list[str]) -> list[str]:
    """Each source's given id, or else its path from the PATH or the manifest's folder that it was found under."""
    places = zip(specs, given, _suffixes(specs), strict=True)
    ids = [spec.id or _path_from(root, spec.path) + suffix for spec, root, suffix in places]
    if clashing := _clashing(ids):
        raise Error(
            f"{specs[clashing[0]].path}: with ids = 'path', it and another source both have the id "
            f"{ids[clashing[0]]!r}; give a PATH that holds both, or give each its own id"
        )
    return ids


def _path_from(root: str, path: str) -> str:
    """A glob starts at its first pattern. A source that is the PATH itself has its name."""
    parts, base = path_parts(path), path_parts(root)
    if parts[: len(base)] != base:
        base = list(takewhile(lambda part: not glob.has_magic(part), base))
    shared = len(list(takewhile(bool, map(operator.eq, base, parts[:-1]))))
    return "/".join(parts[shared:])


def _clashing(ids: list[str]) -> list[int]:
    counts = Counter(ids)
    return [place for place, name in enumerate(ids) if counts[name] > 1]
