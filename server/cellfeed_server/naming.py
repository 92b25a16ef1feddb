"""Makes failures name the file or source that they come from."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import DataError, Error, Unavailable, one_line

# What a network file system or a mounted bucket gives while its server is busy or out of reach.
_PASSING_ERRORS = {errno.EAGAIN, errno.ECONNABORTED, errno.ECONNRESET, errno.ESTALE, errno.ETIMEDOUT}


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Makes any failure an Error that names the source and holds no credential."""
    try:
        yield
    except MemoryError:
        raise DataError(f"{source}: reading it needs more memory than there is; it may be damaged") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _PASSING_ERRORS:
            raise Unavailable(f"{source}: its storage is unavailable: {os.strerror(error.errno)}") from None
        known = isinstance(error, Error)
        text = str(error) if known else f"cannot be read ({one_line(error)}); check that it is whole and readable"
        for name, secret in os.environ.items():
            if name.startswith(("AWS_", "TILEDB_")) and ("KEY" in name or "TOKEN" in name) and len(secret) > 7:
                text = text.replace(secret, "***")
        raise (type(error) if known else DataError)(f"{source}: {text}") from None
