"""Tells local files that were rewritten in place from those that were only touched, by sampling them again.

`Watch` does so while a source is served, and `cached_version` from one opening to the next.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from cellfeed_proto.errors import DataError
from cellfeed_server.sources.base import LocalFiles, changed
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.store.disk import Disk, record_name


class Sighting(NamedTuple):
    """A source's files at one time."""

    stamp: str
    bytes_digest: str
    version: str  # What its rows are filed under in the disk cache.


class Watch:
    """`resample` opens the source afresh, and gives what `rows_digest` would be now. Any thread may check."""

    def __init__(self, files: LocalFiles, seen: Sighting, rows_digest: str, resample: Callable[[], str]) -> None:
        self.files, self.seen, self._rows_digest, self._resample = files, seen, rows_digest, resample
        self._verdict = (seen.stamp, True)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self.files, self.seen, self._rows_digest, self._resample)

    def is_untouched(self) -> bool:
        """True only if the source is one file that `check` would pass, and far quicker to tell."""
        stamp, sound = self._verdict
        return sound and isinstance(self.files, PinnedFile) and self.files.has_stamp(stamp)

    def check(self) -> None:
        stamp = self.files.stamp()
        with self._lock:
            if stamp != self._verdict[0]:
                self._verdict = (stamp, self._samples_are_equal())
            if not self._verdict[1]:
                raise changed("was changed or replaced")

    def _samples_are_equal(self) -> bool:
        if self.files.sample_bytes() != self.seen.bytes_digest:
            return False
        try:
            return self._resample() == self._rows_digest
        except DataError as error:
            # It may pass, so it is no verdict.
            raise changed(f"was touched and cannot be opened again ({error})") from None


def last_sighting(disk: Disk, place: str) -> Sighting | None:
    stored = disk.recall(record_name(place))
    return None if stored is None else Sighting(*stored)


def cached_version(
    disk: Disk, place: str, version: str, files: LocalFiles, same_rows: Callable[[str], bool | None]
) -> Sighting:
    """Finds the version under which the cache's rows are these files' rows, or a new one, and records it.

    `version` is the source's own. `same_rows` says whether the survey cached under a version agrees with the files as
    they are now, or gives None if there is no such survey.
    """
    stamp, last = files.stamp(), last_sighting(disk, place)
    if last is not None and last.stamp == stamp:
        return last
    bytes_digest = files.sample_bytes()
    if last is not None:
        version, valid = last.version, last.bytes_digest == bytes_digest and same_rows(last.version) is not False
    else:
        # Rows with no record are from a server that kept none, or from before the cache was emptied.
        valid = not disk.holds(place, version) or same_rows(version) is True
    now = Sighting(stamp, bytes_digest, version if valid else f"stamp {stamp}")
    disk.keep(record_name(place), now)
    return now
