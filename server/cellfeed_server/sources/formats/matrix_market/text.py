"""Text files that may be gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import DataError, one_line
from cellfeed_server.sources.storage.ranged import RangedFile

SCAN_BYTES = 8 << 20
_GZIP = b"\x1f\x8b"


@contextmanager
def unzipped(file: RangedFile, buffer_bytes: int = SCAN_BYTES) -> Iterator[io.BufferedIOBase]:
    """Gzip's checksum is verified once the stream is read to its end."""
    with file.stream(min(buffer_bytes, file.size + len(_GZIP))) as stream:
        try:
            yield gzip.GzipFile(fileobj=stream) if stream.peek().startswith(_GZIP) else stream
        except EOFError:
            raise DataError("it is cut short, in the middle of its gzip stream; copy or download it again") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"its gzip stream is corrupt ({one_line(error)}); copy or download it again") from None
