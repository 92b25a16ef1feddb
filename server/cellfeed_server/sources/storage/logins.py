"""The logins that people have on AWS and Google Cloud, through the makers' own libraries, which renew them.

Keys in the environment, and the role of a pod, task or instance, are left to obstore.
"""

import importlib.util
import json
import os
import threading
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cellfeed_proto.errors import DataError, need, one_line
from cellfeed_proto.files import read_text
from cellfeed_server.sources.storage.faults import unreached

_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_GOOGLE_KEYS = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)
_KNOWN_TO_OBSTORE = ("service_account", "authorized_user")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_LOGIN_SECONDS = 20
_lock = threading.Lock()


class Profile(NamedTuple):
    """In obstore's words."""

    keys: dict[str, str]
    endpoint: str | None
    region: str | None


def cloud_variables() -> tuple[tuple[str, str], ...]:
    """What logins and stores are made from, and so are kept by."""
    names = (name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_", "HOME")))
    return tuple((name, os.environ[name]) for name in names)


def read_again() -> None:
    """After a refusal for age, since other programs write new keys to the same files."""
    _aws_session.cache_clear()
    _google_credentials.cache_clear()


def aws_profile() -> Profile | None:
    """With keys that hold for now. None if keys are in the environment, or no profile has any."""
    is_named = bool(os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE"))
    paths = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _AWS_FILES.items())
    if os.environ.get("AWS_ACCESS_KEY_ID") or not (is_named or (any(map(os.path.isfile, paths)) and _has("botocore"))):
        return None
    faults = need("botocore.exceptions", "aws", "an AWS profile")
    with _lock:
        try:
            session = _aws_session(cloud_variables())
            if (credentials := session.get_credentials()) is None:
                return None
            key, secret, token, *_ = credentials.get_frozen_credentials()
        except (faults.ProfileNotFound, faults.ConfigParseError) as error:
            raise DataError(f"its AWS profile cannot be read ({one_line(error)}); check AWS_PROFILE") from None
        except (faults.BotoCoreError, faults.ClientError, RuntimeError) as error:
            read_again()
            raise unreached(f"the AWS login failed ({one_line(error)}); log in again") from None
        settings = session.get_scoped_config()
    keys = {"access_key_id": key, "secret_access_key": secret, **({"session_token": token} if token else {})}
    return Profile(keys, settings.get("endpoint_url"), settings.get("region"))


@lru_cache(1)
def _aws_session(variables: object) -> Any:
    return need("botocore.session", "aws", "an AWS profile").Session()


def google_login_file() -> str | None:
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    usual = os.path.join(folder, "application_default_credentials.json")
    return os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or (usual if os.path.isfile(usual) else None)


def has_google_keys() -> bool:
    return any(map(os.environ.get, _GOOGLE_KEYS))


def google_token() -> str | None:
    """One that holds for now. None if there is no file of a login, or if it is left to obstore."""
    if has_google_keys() or (path := google_login_file()) is None:
        return None
    if not _has("google.auth") and _kind_of_login(path) in _KNOWN_TO_OBSTORE:
        return None
    faults = need("google.auth.exceptions", "gcp", "this kind of Google login")
    transport = need("google.auth.transport.requests", "gcp", "this kind of Google login")
    with _lock:
        try:
            credentials = _google_credentials(cloud_variables())
            if not credentials.valid:
                credentials.refresh(partial(transport.Request(), timeout=_LOGIN_SECONDS))
        except faults.DefaultCredentialsError as error:
            raise DataError(f"its Google login cannot be read ({one_line(error)}); log in again") from None
        except faults.GoogleAuthError as error:
            read_again()
            remedy = "run `gcloud auth application-default login`"
            raise unreached(f"the Google login failed ({type(error).__name__}); {remedy}") from None
        return str(credentials.token)


@lru_cache(1)
def _google_credentials(variables: object) -> Any:
    return need("google.auth", "gcp", "this kind of Google login").default(scopes=_GOOGLE_SCOPES)[0]


def _kind_of_login(path: str) -> str | None:
    with suppress(ValueError, AttributeError):
        return json.loads(read_text(path)).get("type")
    return None


def _has(module: str) -> bool:
    with suppress(ModuleNotFoundError):
        return importlib.util.find_spec(module) is not None
    return False
