"""Paths that are URLs. What may be secret in one is split off as soon as it is given, so no message can hold it."""

import re
from dataclasses import dataclass, field

_BUCKETS, _WEB = ("s3://", "gs://"), ("https://", "http://")
# Schemes that are refused match too, so that the refusal shows no secret. In the others, "?" is part of a glob.
_WEB_URL = re.compile(r"((?!s3:|gs:|file:)\w+://)(?:([^/?#]*)@)?([^?#]*)(\?[^#]*)?(?:#.*)?", re.DOTALL)


@dataclass(frozen=True)
class UrlSecrets:
    login: str = field(default="", repr=False)  # user:password
    query: str = field(default="", repr=False)  # With its "?".


def is_url(path: str) -> bool:
    return path.startswith(_BUCKETS + _WEB)


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def in_bucket(path: str) -> bool:
    """Buckets can be listed, and web servers cannot."""
    return path.startswith(_BUCKETS)


def split_secrets(path: str) -> tuple[str, UrlSecrets]:
    """The path as it may be shown, and the rest of it."""
    if not (match := _WEB_URL.fullmatch(path)):
        return path, UrlSecrets()
    scheme, login, place, query = match.groups("")
    return scheme + place, UrlSecrets(login, query)
