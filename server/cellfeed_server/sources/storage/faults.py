"""What a failed request means: which faults may pass, and how to tell of the rest without the URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import DataError, Error, StorageFault, one_line

# obstore and TileDB give a fault's kind only in its text.
_STATUS = re.compile(r"(?:status code:|HTTP Response Code:|with status) (\d{3})\b")
_PASSING_STATUSES = {408, 429, *range(500, 600)} - {501, 505}
_BUSY = re.compile(r"\b(?:SlowDown|RequestTimeout|InternalError|ServiceUnavailable)\b")
_CUT = re.compile(r"error sending request|response body|HTTP error: |curlCode: \d+|HTTP Response Code: -1")
_MISCONFIGURED = re.compile(r"certificate|builder error", re.IGNORECASE)
_CODE = re.compile(r"<Code>(\w{1,40})</Code>")
_URL = re.compile(r"\w+://\S+")
_NO_TOKEN = re.compile(r"performing token request|/latest/api/token")
UNTRUSTED = "its server's certificate is not trusted; name its authority's in SSL_CERT_FILE"
NO_RANGES = "its server ignores range requests, so it cannot be read in place; download the file"


class Unreached(StorageFault):
    """No answer came, or no login. Where none ever has, the address or the settings are the likelier cause."""


class NoSuchObject(DataError, FileNotFoundError):
    pass


class PastTheEnd(DataError):
    pass


class Forbidden(DataError):
    """The host does not let this caller see it."""


def unreached(cause: str = "the connection failed, was cut or timed out") -> Unreached:
    return Unreached(f"its storage is unavailable: {cause}")


def answered(status: int, text: str, remedy: str) -> Error:
    """For an answer that is not what was asked for. Its `text` may echo a signature, so only a code is taken."""
    if (busy := _BUSY.search(text)) or status in _PASSING_STATUSES:
        return StorageFault(f"its storage is unavailable: it answered {status} {busy[0] if busy else ''}".rstrip())
    if status == 404:
        return NoSuchObject("no such file is there (404); check the URL")
    answer = f"{status} {code[1]}" if (code := _CODE.search(text)) else str(status)
    kind = {401: Forbidden, 403: Forbidden, 416: PastTheEnd}.get(status, DataError)
    return kind(f"its server answered {answer}; {remedy}")


def http_status(error: Exception) -> int | None:
    return int(status[1]) if (status := _STATUS.search(str(error))) else None


def library_fault(error: Exception, remedy: str) -> Error:
    """obstore's or TileDB's error, whose text holds the whole URL."""
    text = str(error)
    status = http_status(error)
    if "Range request not supported" in text or "non-partial response" in text:
        return DataError(NO_RANGES)
    if status is not None and (status >= 300 or _BUSY.search(text)):
        return answered(status, text, remedy)
    if _NO_TOKEN.search(text):
        return unreached("no credentials came; give some, or set s3_anonymous")
    if _CUT.search(text) and not _MISCONFIGURED.search(text):
        return unreached()
    if "certificate" in text.lower():
        return DataError(UNTRUSTED)
    if "redirect without LOCATION" in text:
        return DataError("its bucket is in another region; set s3_region")
    cause = one_line(Exception(_URL.sub("its URL", text.partition("\n")[0])))
    if "invalid path" in text:
        return DataError(f"a key in it cannot be listed ({cause}); give a folder without it, or list the files")
    return DataError(f"it cannot be fetched ({cause}); check the URL")


@contextmanager
def passing_faults() -> Iterator[None]:
    """Makes `Unavailable` of a library's error if asking again may help. Clients show only a short message whole."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(fault := library_fault(error, ""), StorageFault):
            raise fault from None
        raise
