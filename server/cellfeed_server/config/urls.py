"""Paths that are URLs. What may be secret in one is split off as soon as it is given, so no message can hold it."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote_plus

from cellfeed_proto.keyed import digest

_BUCKETS, _WEB = ("s3://", "gs://"), ("https://", "http://")
# Schemes that are refused match too, so that the refusal shows no secret. In the others, "?" is part of a glob.
_WEB_URL = re.compile(r"((?!s3:|gs:|file:)\w+://)(?:([^/?#]*)@)?([^?#]*)(\?[^#]*)?(?:#.*)?", re.DOTALL)

# Parameters that only grant access, by their names in lower case. Any other may choose the file.
_SIGNATURE = re.compile(
    r"x-(amz|goog|oss|cos)-(algorithm|credential|date|expires|signedheaders|signature(-version)?|security-token)"
    r"|x-amz-(content-sha256|checksum-mode|region-set)|x-id|response-(content-\w+|cache-control|expires)"
    r"|(aws|oss)accesskeyid|googleaccessid|key-pair-id|signature|sig|hmac"
)
_SAVE_IT = "download=true"  # It ends Hugging Face's links, and speaks only to a browser.
_EXPIRY = {"expire", "expires", "expiry", "expiration", "exp"}
# These are grants only beside all the names of a key, since a name such as `sp` may as well stand for a species.
_BESIDE = {
    ("sig", "se"): {
        *("sv", "ss", "srt", "sp", "se", "st", "spr", "sip", "sr", "si", "sdd", "ses", "scid", "saoid", "suoid"),
        *("skoid", "sktid", "skt", "ske", "sks", "skv", "rscc", "rscd", "rsce", "rscl", "rsct"),
    },
    ("key-pair-id",): {"policy"},
    ("signature",): {"keyname", "urlprefix", *_EXPIRY},
    ("hmac",): _EXPIRY,
    ("sig",): _EXPIRY,
    ("token",): _EXPIRY - {"exp"},
}
# These grant access, and may choose the file as well.
_TOKEN = re.compile(r".*(token|secret|password|api[-_]?key|access[-_]?key)_*|auth(orization|[-_]?key)?|jwt")


@dataclass(frozen=True)
class UrlSecrets:
    login: str = field(default="", repr=False)  # user:password
    query: str = field(default="", repr=False)  # With its "?".

    @property
    def identity(self) -> str:
        """A hash of the query less its signature and tokens, which may be shown. Empty if nothing else is in it."""
        kept = [pair for name, pair in self._unsigned() if not _TOKEN.fullmatch(name)]
        return digest("&".join(kept)) if kept else ""

    @property
    def has_token(self) -> bool:
        """A signature is for the file that the rest of the URL names. A token may itself choose the file."""
        return any(_TOKEN.fullmatch(name) for name, _ in self._unsigned())

    def _unsigned(self) -> list[tuple[str, str]]:
        """Each parameter's name and its whole text, in the order of the names."""
        pairs = (pair for pair in self.query[1:].split("&") if pair and pair != _SAVE_IT)
        named = [(unquote_plus(pair.partition("=")[0]).lower(), pair) for pair in pairs]
        names = {name for name, _ in named}
        signing = {name for key, grants in _BESIDE.items() if names.issuperset(key) for name in grants}
        unsigned = [(name, pair) for name, pair in named if name not in signing and not _SIGNATURE.fullmatch(name)]
        return sorted(unsigned, key=lambda parameter: parameter[0])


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
