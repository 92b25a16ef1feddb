"""What a failed request means: which faults may pass, and how to tell of the rest without the URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import DataError, Error, StorageFault, one_line

# obstore and TileDB give a fault's kind only in its text.
_STATUS = re.compile(r"(?:status code:|HTTP Response Code:|with status) (\d{3})\b")
_PASSING_STATUSES = {"408", "429", *map(str, range(500, 600))} - {"501", "505"}
_BUSY = re.compile(r"\b(?:SlowDown|RequestTimeout|InternalError|ServiceUnavailable)\b")
_CUT = re.compile(r"error sending request|response body|HTTP error: |curlCode: \d+|HTTP Response Code: -1")
_MISCONFIGURED = re.compile(r"certificate|builder error", re.IGNORECASE)
_CODE = re.compile(r"<Code>(\w{1,40})</Code>")
_URL = re.compile(r"\w+://\S+")
_NO_TOKEN = re.compile(r"performing token request|/latest/api/token")
_REMEDIES = {
    "s3": "check the credentials and s3_region; a public bucket needs s3_anonymous, and some need requester_pays",
    "gs": "check the credentials; a public bucket needs s3_anonymous, and some need requester_pays",
}
_WEB_REMEDY = "check the URL; if it is signed it may have expired, so give a new one and send the server SIGHUP"


def _passing_cause(text: str) -> str | None:
    status = _STATUS.search(text)
    busy = _BUSY.search(text)
    if status and (busy or status[1] in _PASSING_STATUSES):
        return f"it answered {status[1]} {busy[0] if busy else ''}".rstrip()
    if status is None and _NO_TOKEN.search(text):
        return "no credentials came; give some, or set s3_anonymous"
    refused = status is not None and status[1] >= "300"
    if not refused and _CUT.search(text) and not _MISCONFIGURED.search(text):
        return "the connection failed, was cut or timed out"
    return None


@contextmanager
def passing_faults() -> Iterator[None]:
    """Makes `Unavailable` of a library's error if asking again may help. Clients show only a short message whole."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if cause := _passing_cause(str(error)):
            raise StorageFault(f"its storage is unavailable: {cause}") from None
        raise


def http_status(error: Exception) -> int | None:
    return int(status[1]) if (status := _STATUS.search(str(error))) else None


def refusal(error: Exception, url: str) -> DataError:
    """For a fault that will not pass. The library's text holds the whole URL, and a server may echo its signature."""
    text = str(error)
    status = http_status(error)
    if "Range request not supported" in text or "non-partial response" in text:
        return DataError("its server ignores range requests, so it cannot be read in place; download the file")
    if status == 404:
        return DataError("no such file is there (404); check the URL")
    if "redirect without LOCATION" in text:
        return DataError("its bucket is in another region; set s3_region")
    if status is not None:
        answer = f"{status} {code[1]}" if (code := _CODE.search(text)) else str(status)
        return DataError(f"its server answered {answer}; {_REMEDIES.get(url.partition(':')[0], _WEB_REMEDY)}")
    if "certificate" in text.lower():
        return DataError("its server's certificate is not trusted; name its authority's in SSL_CERT_FILE")
    cause = one_line(Exception(_URL.sub("its URL", text.partition("\n")[0])))
    return DataError(f"it cannot be fetched ({cause}); check the URL")
