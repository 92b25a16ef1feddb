"""What the server does once a second, apart from any call."""

import time
from collections import deque

from cellfeed_server import helpers
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.served import Served
from cellfeed_server.service import host
from cellfeed_server.service.servicer import Service

_QUIET_TICKS = 2


class Housekeeper:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._quiet_for = 0
        self._retired: deque[Served] = deque()
        self._cleared_for: set[int] = set()  # The ids of the datasets whose rows scratch last spared.

    def retire(self, served: Served) -> None:
        """For a name that is no longer served. Its pages are freed once its last streams have ended."""
        self._retired.append(served)

    def tick(self) -> None:
        service = self._service
        service.activity.tick()
        service.interrupt_outdated()
        service.store.readers.end_idle()
        for kind in helpers.EVERY_KIND:
            kind.end_idle()
        streamed = {meter.dataset for meter in service.activity.streams()}
        self._clear_scratch({*streamed, *(served.dataset for served in service.datasets.values())})
        self._quiet_for = 0 if streamed else self._quiet_for + 1
        dropped = [served.drop_idle(streamed, time.monotonic()) for served in service.datasets.values()]
        if self._free_retired() or any(dropped) or self._quiet_for == _QUIET_TICKS:
            host.return_memory()

    def _clear_scratch(self, in_use: set[Dataset]) -> None:
        """Removes the rows of sources that have changed, or are no longer served."""
        scratch = self._service.store.scratch
        ids = set(map(id, in_use))
        if scratch is not None and not scratch.is_empty and ids != self._cleared_for:
            scratch.keep_only(version for dataset in in_use for version in dataset.versions)
            self._cleared_for = ids

    def _free_retired(self) -> bool:
        """True if a dataset is now gone."""
        freed = False
        for _ in range(len(self._retired)):
            served = self._retired.popleft()
            tracks = served.every_track()
            self._service.store.forget(tracks)
            if any(track.users for track in tracks):
                self._retired.append(served)
            else:
                freed = True
        return freed
