"""Google Cloud Storage's settings and credentials."""

import os
from typing import Any

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceOptions

_CREDENTIALS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


def _unsigned(options: SourceOptions, emulator: str | None) -> bool:
    """obstore knows neither of Google's own variables, and would ask the instance if it found no credentials."""
    if options.s3_anonymous or any(map(os.environ.get, _CREDENTIALS)):
        return options.s3_anonymous
    no_lookup = os.environ.get("NO_GCE_CHECK", "").lower() == "true"
    return bool(emulator) or (no_lookup and not os.path.exists(os.path.expanduser(_GCLOUD_LOGIN)))


def gcs_store(bucket: str, options: SourceOptions, client: dict[str, Any], **common: Any) -> Any:
    from obstore.store import GCSStore

    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    settings: dict[str, Any] = {"skip_signature": _unsigned(options, emulator), **common}
    if emulator:
        settings["base_url"] = (emulator if "://" in emulator else f"http://{emulator}").rstrip("/")
        client = {**client, "allow_http": True}
    if options.requester_pays is True:
        raise DataError("on Google Cloud, requester_pays is the project to bill; give its id")
    if options.requester_pays:
        client = {**client, "default_headers": {"x-goog-user-project": options.requester_pays}}
    settings["client_options"] = client
    return GCSStore(bucket, **settings)
