"""Where the ranks of a torch.distributed run leave word for each other, whatever their servers: torch's own store.

No call waits for another rank. Each process has a connection of its own, so DataLoader workers can post too.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from importlib import import_module
from typing import Any

from cellfeed_proto.keyed import digest
from cellfeed_proto.v1 import feed_pb2 as pb

_TIMEOUT = timedelta(seconds=10)
_KEPT_POSTS = 16


@dataclass(frozen=True)
class Board:
    """One dataset's view. Once the store has gone with the rank that held it, nothing is posted and nothing known."""

    address: tuple[Any, ...]  # From `ranks.store_address`.
    mine: pb.MeetRequest

    def post(self) -> None:
        """A rank has one key, with the latest word of each of its datasets. Its workers may write there at once."""
        key, instance = self._posts_key(self.mine.trainer.rank), self.mine.trainer.instance
        with suppress(RuntimeError):
            store = self._store()
            store.set(self._stream_key(self.mine.trainer.rank), "made")
            found, wanted = _read(store, key), None
            while found != wanted:
                kept = [said for said in _posts(found) if said.trainer.instance != instance]
                wanted = pb.MeetRequest(others=[*kept, self.mine][-_KEPT_POSTS:]).SerializeToString()
                found = store.compare_set(key, found, wanted)

    def posts(self) -> list[pb.MeetRequest] | None:
        """The next ranks', and this rank's own, since a server that it has just started knows of neither."""
        with suppress(RuntimeError):
            store = self._store()
            near = {self.mine.trainer.rank, *self._next_ranks()}
            return [said for rank in near for said in _posts(_read(store, self._posts_key(rank)))]
        return None

    def is_only_mine(self) -> bool:
        """Whether neither of the next ranks has made this stream, even under another name of job or dataset."""
        with suppress(RuntimeError):
            store = self._store()
            return not any(store.check([self._stream_key(rank)]) for rank in self._next_ranks())
        return False

    def _next_ranks(self) -> set[int]:
        trainer = self.mine.trainer
        return {(trainer.rank + step) % trainer.world_size for step in (-1, 1)}

    def _posts_key(self, rank: int) -> str:
        trainer = self.mine.trainer
        job = digest(json.dumps([self.mine.dataset, trainer.job, trainer.name, trainer.world_size]))
        return f"cellfeed/{self.mine.run}/{job}/{rank}"

    def _stream_key(self, rank: int) -> str:
        return f"cellfeed/{self.mine.run}/{self.mine.stream}/{rank}"

    def _store(self) -> Any:
        """A file store is opened for each use, since torch deletes its file only once nobody holds it."""
        if len(self.address) == 1:
            store = (
                import_module("torch.distributed").FileStore(self.address[0], -1)
                if os.path.exists(self.address[0])
                else None
            )
        else:
            store = _connected(*self.address, self.mine.run, os.getpid())
        if store is None:
            raise RuntimeError("the store has gone")
        return store


@lru_cache(4)
def _connected(host: str, port: int, run: str, process: int) -> Any:
    """None if it cannot be reached, which is not tried again."""
    with suppress(RuntimeError):
        return import_module("torch.distributed").TCPStore(host, port, timeout=_TIMEOUT, wait_for_workers=False)
    return None


def _read(store: Any, key: str) -> bytes:
    """`get` alone would wait for the key."""
    return store.get(key) if store.check([key]) else b""


def _posts(value: bytes) -> list[pb.MeetRequest]:
    return list(pb.MeetRequest.FromString(value).others)
