"""The form in which the disk cache keeps what was learnt from sources: JSON, and Arrow for what is long."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import pyarrow as pa

import cellfeed_proto
import cellfeed_server
from cellfeed_proto.keyed import digest
from cellfeed_server.store.disk import Disk

FORMAT = 1
FEWEST_SOURCES = 20  # Fewer are quick to open and to read a column from.
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd")


@cache
def readers_version() -> str:
    """Differs after any change to the code that a record's content could depend on."""
    folders = (Path(package.__path__[0]) for package in (cellfeed_server, cellfeed_proto))
    code = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return digest(h5py.__version__, pa.__version__, *code)


def _heading(state: str) -> bytes:
    return f"{FORMAT} {readers_version()} {state}\n".encode()


def keep(disk: Disk, name: str, state: str, facts: Any, arrays: dict[str, pa.Array] | None = None) -> None:
    """`state` tells the data that the record is true of from any other."""
    parts: list[Any] = [_heading(state) + json.dumps(facts).encode()]
    if arrays:
        # Each array is one entry of a list column, since their lengths differ.
        lists = {key: pa.LargeListArray.from_arrays([0, len(array)], array) for key, array in arrays.items()}
        table, sink = pa.table(lists), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
            writer.write(table)
        parts.append(sink.getvalue())
    disk.keep_learnt(name, b"\n".join(parts))


def recall(disk: Disk, name: str, state: str) -> tuple[Any, dict[str, pa.Array]] | None:
    """None if the record is absent, damaged, of another state, or from other code."""
    stored, heading = disk.recall_bytes(name), _heading(state)
    if stored is None or not stored.startswith(heading):
        return None
    text, _, body = stored[len(heading) :].partition(b"\n")
    facts = json.loads(text)
    if not body:
        return facts, {}
    table = pa.ipc.open_stream(body).read_all()
    table.validate(full=True)
    return facts, {key: table[key][0].values for key in table.column_names}
