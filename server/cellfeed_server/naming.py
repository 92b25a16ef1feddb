"""Makes failures name the file or source that they come from."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import DataError, Error, StorageFault, one_line

# What a network file system or a mounted bucket gives while its server is busy or out of reach.
_PASSING_ERRORS = {errno.EAGAIN, errno.ECONNABORTED, errno.ECONNRESET, errno.ESTALE, errno.ETIMEDOUT}


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Makes any failure an Error that names the source and holds no credential."""
    try:
        yield
    except Exception as error:
        explained = explain(error)
        raise type(explained)(f"{source}: {explained}") from None


def explain(error: Exception) -> Error:
    """Any failure to read a source, as an Error that holds no credential."""
    if isinstance(error, MemoryError):
        return DataError("reading it needs more memory than there is; it may be damaged")
    if isinstance(error, OSError) and error.errno in _PASSING_ERRORS:
        return StorageFault(f"its storage is unavailable: {os.strerror(error.errno)}")
    if not isinstance(error, Error):
        error = DataError(f"cannot be read ({one_line(error)}); check that it is whole and readable")
    text = str(error)
    for name, secret in os.environ.items():
        if name.startswith(("AWS_", "TILEDB_")) and ("KEY" in name or "TOKEN" in name) and len(secret) > 7:
            text = text.replace(secret, "***")
    return type(error)(text)
