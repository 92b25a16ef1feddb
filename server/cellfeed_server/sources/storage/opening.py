"""One way to open a single file, by local path or by URL."""

from collections.abc import Callable
from typing import TypeVar

from cellfeed_server.config.options import SourceOptions, SourceSpec
from cellfeed_server.config.urls import is_url
from cellfeed_server.sources.storage.ranged import LocalFile, RangedFile

__all__ = ["Opened", "Opener", "RangedFile", "is_url", "open_file"]

Opened = TypeVar("Opened")
Opener = Callable[[str, SourceSpec], Opened]  # `open_file`, or something that fails as it does.


def open_file(path: str, options: SourceOptions) -> RangedFile:
    """Pins the file's present version. A missing one is a FileNotFoundError.

    Pass the source's spec as `options`: a signed URL's query is there, and not in `path`.
    """
    if is_url(path):
        from cellfeed_server.sources.storage.remote import RemoteFile

        return RemoteFile(path, options)
    return LocalFile(path)
