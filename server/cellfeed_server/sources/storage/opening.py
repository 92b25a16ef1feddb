"""One way to open a file and one to open a folder, by local path or by URL."""

import os
from collections.abc import Callable
from typing import TypeVar

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceOptions, SourceSpec, in_bucket, is_url, on_hub
from cellfeed_server.sources.storage.files import Folder, LocalFolder, ZipFolder
from cellfeed_server.sources.storage.ranged import LocalFile, RangedFile

Opened = TypeVar("Opened")
FileOpener = Callable[[str, SourceSpec], Opened]  # `open_file`, or something that fails as it does.


def open_file(path: str, options: SourceOptions) -> RangedFile:
    """Pins the file's present version. A missing one is a FileNotFoundError.

    Pass the source's spec as `options`: a signed URL's query is there, and not in `path`.
    """
    if on_hub(path):
        from cellfeed_server.sources.storage.hub import HubFile

        return HubFile(path)
    if is_url(path):
        from cellfeed_server.sources.storage.remote import RemoteFile

        return RemoteFile(path, options)
    return LocalFile(path)


def open_folder(path: str, options: SourceOptions) -> Folder:
    if on_hub(path):
        from cellfeed_server.sources.storage.hub import HubFolder

        return HubFolder(path)
    if in_bucket(path):
        from cellfeed_server.sources.storage.buckets import BucketFolder

        return BucketFolder(path, options)
    if is_url(path):
        raise DataError("a web server's folders cannot be listed; give each file's URL, or the s3:// or gs:// path")
    return LocalFolder(path) if os.path.isdir(path) else ZipFolder(path)
