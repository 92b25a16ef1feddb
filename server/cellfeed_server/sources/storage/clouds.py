"""The settings with which a bucket on S3 or Google Cloud Storage is reached."""

import json
import os
from typing import Any

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.storage import logins, web

# Each is a set of variables that gives credentials with no look-up of the instance's role: keys, EKS's web identity,
# an ECS task's role, and EKS's pod identity.
_S3_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID",),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_AMAZON = "https://s3.amazonaws.com"
# Without some account, obstore reads gcloud's login even for unsigned requests, and fails on kinds that it lacks.
_NO_ACCOUNT = json.dumps({"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True})
_regions: dict[tuple[str | None, str], str] = {}  # By endpoint and bucket.


def s3_settings(bucket: str, options: SourceOptions) -> dict[str, Any]:
    """obstore's. They have an `endpoint` only if that is not Amazon's."""
    env = os.environ.get
    profile = (None if options.s3_anonymous else logins.aws_profile()) or logins.Profile({}, None, None)
    endpoint = options.s3_endpoint or env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL") or profile.endpoint
    if endpoint and "@" in endpoint:
        raise DataError("the S3 endpoint holds a credential; put it in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if endpoint and "://" not in endpoint:
        endpoint = "https://" + endpoint
    given = options.s3_region or env("AWS_REGION") or env("AWS_DEFAULT_REGION") or profile.region or "us-east-1"
    region = _regions.get((endpoint, bucket), given)
    settings: dict[str, Any] = {"region": region, "skip_signature": options.s3_anonymous, **profile.keys}
    if endpoint:
        settings["endpoint"] = settings["aws_endpoint_url_s3"] = endpoint  # The second would come from the environment.
    if options.requester_pays:
        settings["request_payer"] = True
    if not options.s3_anonymous and not profile.keys:
        _require_credentials()
    return settings


def learn_region(bucket: str, settings: dict[str, Any]) -> bool:
    """True if the bucket is in another than that of the settings. S3 tells anyone, even in a refusal."""
    endpoint = settings.get("endpoint")
    answer = web.send("HEAD", f"{(endpoint or _AMAZON).rstrip('/')}/{bucket}", {}, 0)
    region = answer.headers.get("x-amz-bucket-region", settings["region"])
    _regions[endpoint, bucket] = region
    return bool(region != settings["region"])


def _require_credentials() -> None:
    """obstore does not know AWS_EC2_METADATA_DISABLED, and would ask the instance if it found nothing else."""
    no_lookup = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if no_lookup and not any(all(map(os.environ.get, names)) for names in _S3_CREDENTIALS):
        raise DataError(
            "no S3 credentials, and AWS_EC2_METADATA_DISABLED rules out the instance's role; set AWS_PROFILE, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, give the pod or task a role, or set s3_anonymous"
        )


def gcs_settings(options: SourceOptions) -> dict[str, Any]:
    """obstore's, and `project`, which is the one to bill."""
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    settings: dict[str, Any] = {}
    if _is_unsigned(options, emulator):
        settings["skip_signature"] = True
        if not logins.has_google_keys():
            settings["service_account_key"] = _NO_ACCOUNT
    elif (token := logins.google_token()) is not None:
        settings["bearer_token"] = token
    if emulator:
        settings["base_url"] = (emulator if "://" in emulator else f"http://{emulator}").rstrip("/")
    if options.requester_pays is True:
        raise DataError("on Google Cloud, requester_pays is the project to bill; give its id")
    if options.requester_pays:
        settings["project"] = options.requester_pays
    return settings


def _is_unsigned(options: SourceOptions, emulator: str | None) -> bool:
    """obstore knows neither of Google's own variables, and would ask the instance if it found no credentials."""
    if options.s3_anonymous or logins.has_google_keys() or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return options.s3_anonymous
    no_lookup = os.environ.get("NO_GCE_CHECK", "").lower() == "true"
    return bool(emulator) or (no_lookup and logins.google_login_file() is None)
