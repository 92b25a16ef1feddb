"""What the server does once a second, apart from any call."""

import time

from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.service import host
from cellfeed_server.service.servicer import Service

_QUIET_TICKS = 2


class Housekeeper:
    def __init__(self, service: Service) -> None:
        self._service, self._quiet_for = service, 0
        self._retired = service.retired

    def retire(self, datasets: list[Dataset]) -> None:
        """Their pages are freed once their last streams have ended."""
        self._retired.extend(datasets)

    def tick(self) -> None:
        self._service.activity.tick()
        self._service.interrupt_outdated()
        self._retire_idle_subsets()
        self._quiet_for = 0 if self._service.activity.streams() else self._quiet_for + 1
        if self._free_retired() or self._quiet_for == _QUIET_TICKS:
            host.return_memory()

    def _retire_idle_subsets(self) -> None:
        service = self._service
        streamed = {meter.dataset for meter in service.activity.streams()}
        self.retire(service.subsets.drop_idle(streamed, set(service.datasets.values()), time.monotonic()))

    def _free_retired(self) -> bool:
        """True if a dataset is now gone."""
        freed = False
        for _ in range(len(self._retired)):
            dataset = self._retired.popleft()
            tracks = list(dataset.tracks.values())
            self._service.store.forget(tracks)
            if any(track.users for track in tracks):
                self._retired.append(dataset)
            else:
                freed = True
        return freed
