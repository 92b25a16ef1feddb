"""Text files, however they were saved."""

import codecs

import pyarrow as pa

from cellfeed_proto.errors import DataError


def read_text(path: str) -> str:
    """A file's text, whatever its encoding, with plain line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise DataError(f"it cannot be opened ({error.strerror}); check the path") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError("it is a spreadsheet's own format; save it as CSV")
    if data.startswith(b"\x1f\x8b"):
        data = pa.input_stream(pa.py_buffer(data), compression="gzip").read()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise DataError("it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
