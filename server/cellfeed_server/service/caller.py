"""Who made a call, and the work that is under way for it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server import owners
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.service.host import with_heartbeats
from cellfeed_server.work import Work

Result = TypeVar("Result")


@dataclass
class Caller:
    token: str | None
    peer: str  # As gRPC spells it, such as "ipv4:10.0.0.7:41234".
    cancel: Callable[[], object]  # Ends the call, from any thread.
    work: Work = field(default_factory=Work)  # Stopped when the call ends.
    dataset_name: str = ""
    served: Dataset | None = None  # What its dataset's name stood for when it was looked up.

    @property
    def host(self) -> str:
        return unquote(self.peer.partition(":")[2].rpartition(":")[0])

    def progress(self) -> pb.Progress:
        return pb.Progress(done=self.work.done, total=self.work.total)

    def wait_for(self, function: Callable[[], Result], kind: Any = None) -> Generator[bytes, None, Result]:
        """Yields heartbeats while `function` runs. Those of a `kind` of response carry its progress."""
        owned = partial(owners.owned, self.work.stop, owners.Lane(self.dataset_name), function)
        return with_heartbeats(owned, lambda: kind(progress=self.progress()).SerializeToString() if kind else b"")
