"""S3's and Google Cloud Storage's settings and credentials."""

import os
from typing import Any

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceOptions

# Each is a set of variables that gives credentials with no look-up of the instance's role: keys, EKS's web identity,
# an ECS task's role, and EKS's pod identity.
_S3_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID",),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_GCS_CREDENTIALS = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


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
    if no_lookup and not any(all(map(os.environ.get, names)) for names in _S3_CREDENTIALS):
        raise DataError(
            "no S3 credentials, and AWS_EC2_METADATA_DISABLED rules out the instance's role; set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, give the pod or task a role, or set s3_anonymous"
        )


def s3_store(bucket: str, options: SourceOptions, client: dict[str, Any], **common: Any) -> Any:
    from obstore.store import S3Store

    endpoint, region = s3_settings(options)
    settings: dict[str, Any] = {"region": region, "skip_signature": options.s3_anonymous, **common}
    if endpoint:
        settings["endpoint"] = endpoint
    if options.requester_pays:
        settings["request_payer"] = True
    if not options.s3_anonymous:
        _require_credentials()
    settings["client_options"] = {**client, "allow_http": bool(endpoint and endpoint.startswith("http://"))}
    return S3Store(bucket, **settings)


def _unsigned(options: SourceOptions, emulator: str | None) -> bool:
    """obstore knows neither of Google's own variables, and would ask the instance if it found no credentials."""
    if options.s3_anonymous or any(map(os.environ.get, _GCS_CREDENTIALS)):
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
