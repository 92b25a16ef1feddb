"""Keeps the disk cache from other users, who could otherwise read its cells or put in their own."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from cellfeed_proto.errors import Error

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def refuse_another_users(folder: str) -> None:
    if (path := _another_users(folder)) is not None:
        raise Error(
            f"the cache folder {path} belongs to another user, who could read or change the cached cells; "
            "give --cache-dir a new folder, or one of your own"
        )


def _another_users(folder: str) -> str | None:
    """The folder or its parent, if it or a link to it is not ours. The parent may be root's, as a mounted disk is."""
    for path, owners in ((os.path.dirname(folder), {os.geteuid(), 0}), (folder, {os.geteuid()})):
        with suppress(OSError):
            if os.lstat(path).st_uid not in owners or os.stat(path).st_uid not in owners:
                return path
    return None


def make_folder(folder: str) -> None:
    """Raises OSError unless it ends up ours alone. A parent that was there before keeps its mode."""
    for path in (os.path.dirname(folder), folder):
        os.makedirs(path, mode=0o700, exist_ok=True)
    if _another_users(folder):
        raise PermissionError("it belongs to another user")
    if (mode := os.stat(folder).st_mode) & _OTHERS:
        os.chmod(folder, mode & stat.S_IRWXU)
        if os.stat(folder).st_mode & _OTHERS:
            raise PermissionError("its file system cannot keep other users out")


def close_files(folder: str, is_cached: Callable[[str], bool]) -> None:
    """Closes the cache's files to other users, and removes those that one of them put there."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # Another server has just dropped it.
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode) or not is_cached(entry.name):
                    continue
                if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
                    os.unlink(entry.path)
                elif status.st_mode & _OTHERS:
                    os.chmod(entry.path, status.st_mode & stat.S_IRWXU)


def open_file(path: str, flags: int) -> int:
    """A descriptor to write to. The file is ours, even if the folder has been swapped for another meanwhile."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError("a file in it belongs to another user")
    return descriptor
