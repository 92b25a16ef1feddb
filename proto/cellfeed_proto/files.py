"""Small files that both sides open: users' text, however it was saved, and tokens and certificates."""

import io
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import webencodings

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError

# In a folder that `cellfeed credentials` made.
TOKENS, CERTIFICATE, KEY = "tokens", "tls.crt", "tls.key"
_STEP_BYTES = 4 << 20
_AS_UTF8 = 'save it as UTF-8, which spreadsheets call "CSV UTF-8"'


def own_token_file(address: str) -> Path:
    """Where a server leaves a token for its own user, on a system that cannot say which user a connection is from."""
    return Path(os.path.expanduser("~"), ".cache", "cellfeed", f"token-{quote(address, safe='')}")


def write_private(path: Path, text: str) -> None:
    """Makes a new file, which no other user can ever have opened."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def read_text(path: str) -> str:
    """The `decoded` text of a file, which may be gzipped."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise DataError(f"it cannot be opened ({error.strerror}); check the path") from None
    if data.startswith(b"\x1f\x8b"):
        data = inflated(pa.input_stream(pa.py_buffer(data), compression="gzip"), len(data))
    return decoded(data)


def inflated(stream: Any, file_bytes: int) -> bytes:
    """All of a stream that may be compressed, unless it is beyond reason for its file."""
    data = io.BytesIO()
    while part := stream.read(_STEP_BYTES):
        data.write(part)
        limits.within_reason("bytes of text", data.tell(), file_bytes)
    return data.getvalue()


def decoded(data: bytes) -> str:
    """UTF-8, or UTF-16 by its mark, with plain line ends. No other encoding can be told from the rest."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError("it is a spreadsheet's own format; save it as CSV")
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"its line {line:,} is not UTF-8; {_AS_UTF8}") from None
    if "\0" in text:
        raise DataError(f"it is not text, or is UTF-16 with no byte-order mark; {_AS_UTF8}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
