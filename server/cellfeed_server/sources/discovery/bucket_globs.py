"""Globs in buckets, which match as local ones do: in any part of the path, and with `**` for any depth."""

import fnmatch
import glob
from collections.abc import Iterator

from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.storage.buckets import BucketFolder, split_bucket


def bucket_matches(pattern: str, options: SourceOptions) -> list[str]:
    bucket, key = split_bucket(pattern)
    return sorted(set(_under(bucket, key.split("/"), options)))


def _under(folder: str, parts: list[str], options: SourceOptions) -> Iterator[str]:
    if not parts:
        yield folder
        return
    part, *rest = parts
    if rest and not glob.has_magic(part):
        yield from _under(f"{folder}/{part}", rest, options)
        return
    folders, files = BucketFolder(folder, options).entries()
    if part == "**":
        yield from _under(folder, rest, options)
    for name in fnmatch.filter(folders if rest or part == "**" else folders + files, part):
        if part.startswith(".") or not name.startswith("."):
            yield from _under(f"{folder}/{name}", parts if part == "**" and rest else rest, options)
