"""S3: its settings, its folders, and which of its faults may pass."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from cellfeed_proto.errors import DataError, Error, Unavailable
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.storage.files import FileStatus
from cellfeed_server.sources.storage.folders import Folder

# Each is a set of variables that gives credentials with no look-up of the instance's role: keys, EKS's web identity,
# an ECS task's role, and EKS's pod identity.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID",),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
# obstore and TileDB give a fault's kind only in its text.
_STATUS = re.compile(r"(?:status code:|HTTP Response Code:|with status) (\d{3})\b")
_PASSING_STATUSES = {"408", "429", *map(str, range(500, 600))} - {"501", "505"}
_BUSY = re.compile(r"\b(?:SlowDown|RequestTimeout|InternalError|ServiceUnavailable)\b")
_CUT = re.compile(r"error sending request|response body|HTTP error: |curlCode: \d+|HTTP Response Code: -1")
_MISCONFIGURED = re.compile(r"certificate|builder error", re.IGNORECASE)


def s3_settings(options: SourceOptions) -> tuple[str | None, str]:
    """The endpoint's URL, if it is not Amazon's, and the region."""
    env = os.environ.get
    endpoint = options.s3_endpoint or env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL")
    if endpoint and "@" in endpoint:
        raise DataError("the S3 endpoint holds a credential; put it in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if endpoint and "://" not in endpoint:
        endpoint = "https://" + endpoint
    return endpoint, options.s3_region or env("AWS_REGION") or env("AWS_DEFAULT_REGION") or "us-east-1"


def _require_credentials() -> None:
    """obstore does not know AWS_EC2_METADATA_DISABLED, and would ask the instance if it found nothing else."""
    no_lookup = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if no_lookup and not any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
        raise DataError(
            "no S3 credentials, and AWS_EC2_METADATA_DISABLED rules out the instance's role; set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, give the pod or task a role, or set s3_anonymous"
        )


def _passing_cause(text: str) -> str | None:
    status, busy = _STATUS.search(text), _BUSY.search(text)
    if status and (busy or status[1] in _PASSING_STATUSES):
        return f"S3 answered {status[1]} {busy[0] if busy else ''}".rstrip()
    refused = status is not None and status[1] >= "300"
    if not refused and _CUT.search(text) and not _MISCONFIGURED.search(text):
        return "the connection to S3 failed, was cut or timed out"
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
            raise Unavailable(f"its storage is unavailable: {cause}") from None
        raise


class S3Folder(Folder):
    def __init__(self, uri: str, options: SourceOptions) -> None:
        from obstore.store import S3Store

        bucket, _, prefix = uri.removeprefix("s3://").strip("/").partition("/")
        endpoint, region = s3_settings(options)
        settings: dict[str, Any] = {"region": region, "skip_signature": options.s3_anonymous}
        if endpoint:
            settings["endpoint"] = endpoint
        if not options.s3_anonymous:
            _require_credentials()
        self._store = S3Store(
            bucket,
            prefix=prefix or None,
            client_options={"allow_http": bool(endpoint and endpoint.startswith("http://"))},
            retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
            **settings,
        )

    @passing_faults()
    def children(self, under: str = "") -> list[str]:
        found = self._store.list_with_delimiter(under or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths if path and path != under]

    @passing_faults()
    def listing(self) -> dict[str, FileStatus]:
        return {item["path"]: _status(item) for page in self._store.list(chunk_size=1000) for item in page}

    @passing_faults()
    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        result = self._store.get(key, options={"range": (start, stop)} if stop > start else None)
        status = _status(result.meta)
        return bytes(result.bytes()), status


def _status(item: Any) -> FileStatus:
    tag = (item["e_tag"] or str(item["last_modified"])).strip('"')
    return FileStatus(item["size"], tag, tag)
