"""Local files whose inode or ctime is new, while their size and modification time are not.

`chmod` and an edit that restores the time look alike, so nothing that was read before either is served after it.
`Watch` sees to that while a source is served, and `sighting` from one opening to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cellfeed_proto.errors import Unavailable
from cellfeed_server.migrations import has_sound_old_rows
from cellfeed_server.sources.base import LocalFiles, changed
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.store.disk import Disk, record_name


class Touched(Unavailable):
    """The source must be opened again. The server does that when the client repeats its call."""


class Sighting(NamedTuple):
    """A source's files at one time."""

    stamp: str
    bytes_digest: str
    version: str  # What its rows are filed under in the disk cache.


@dataclass(frozen=True)
class Watch:
    """Any thread may check."""

    files: LocalFiles
    seen: Sighting

    def is_untouched(self) -> bool:
        """True only if the source is one file that `check` would pass, and far quicker to tell."""
        return isinstance(self.files, PinnedFile) and self.files.has_stamp(self.seen.stamp)

    def check(self) -> None:
        if self.files.stamp() == self.seen.stamp:
            return
        if self.files.sample_bytes() != self.seen.bytes_digest:
            raise changed("was changed or replaced")
        raise Touched("it has a new inode or ctime, and is being opened again")


def last_sighting(disk: Disk, place: str) -> Sighting | None:
    stored = disk.recall(record_name(place))
    return None if stored is None else Sighting(*stored)


def sighting(
    files: LocalFiles, disk: Disk | None, place: str, old_version: str, old_survey: Callable[[str], str]
) -> Sighting:
    """The files as they are now, which is recorded. Their rows are filed under their stamp.

    Rows that version 1 of the disk cache filed under `old_version` stay in use for as long as they are sound.
    """
    stamp = files.stamp()
    version = f"stamp {stamp}"
    if disk is None:
        return Sighting(stamp, files.sample_bytes(), version)
    last = last_sighting(disk, place)
    may_be_old = last is None or (last.stamp, last.version) == (stamp, old_version)
    has_old_rows = may_be_old and disk.holds(place, old_version)
    if has_old_rows and has_sound_old_rows(disk, old_survey, files.changed_at(), is_recorded=last is not None):
        version = old_version
    if last is not None and (last.stamp, last.version) == (stamp, version):
        return last
    now = Sighting(stamp, files.sample_bytes(), version)
    disk.keep(record_name(place), now)
    return now
