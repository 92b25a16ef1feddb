"""What a user may say about one source: its path or URL, and its options.

What may be secret in a URL is split off as soon as it is given, so no message can hold it.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal
from urllib.parse import unquote_plus

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from cellfeed_proto.errors import DataError
from cellfeed_proto.keyed import digest

Constant = bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | float | str
PARQUET_OPTIONS = ("gene_column", "value_column", "name_column", "gene_table", "token_column", "marker_token")
_BUCKETS = ("s3://", "gs://")
_HUB = "hf://"
_HUB_URL = re.compile(r"(hf://datasets/[\w.-]+/[\w.-]+(?:@refs/(?:convert|pr)/[^/]+|@[^/]+)?)(/.*)?", re.DOTALL)
_WEB = ("https://", "http://")
# Schemes that are refused match too, so that the refusal shows no secret. In the others, "?" is part of a glob.
_WEB_URL = re.compile(r"((?!s3:|gs:|hf:|file:)\w+://)(?:([^/?#]*)@)?([^?#]*)(\?[^#]*)?(?:#.*)?", re.DOTALL)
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


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


def listed(value: Any) -> Any:
    """Lets one text stand for a list of one."""
    return [value] if isinstance(value, str) else value


class SourceOptions(Strict):
    """docs/configuration.md describes each."""

    layer: str | None = None
    gene_key: str | None = None
    feature_types: Literal["all"] | list[str] | None = None
    modality: str | None = None
    genome: str | None = None
    measurement: str | None = None
    timestamp: int | None = Field(default=None, gt=0)
    attribute: str | None = None
    gene_column: str | None = None
    value_column: str | None = None
    name_column: str | None = None
    cell_table: str | None = Field(default=None, min_length=1, repr=False)  # Either may be a signed URL.
    gene_table: str | None = Field(default=None, min_length=1, repr=False)
    token_column: str | None = None
    marker_token: int | Literal["none"] | None = None
    numeric: list[str] = []
    gene_map: str | None = None
    rename: dict[str, Annotated[str, Field(min_length=1)]] = {}
    constants: dict[str, Constant] = {}
    tiledb_config: dict[str, str] = Field(default={}, repr=False)
    s3_endpoint: str | None = None
    s3_region: str | None = None
    s3_anonymous: bool = False
    requester_pays: bool | str = Field(default=False, union_mode="left_to_right")

    @field_validator("feature_types", "numeric", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any, info: Any) -> Any:
        return "all" if info.field_name == "feature_types" and listed(value) == ["all"] else listed(value)

    @field_validator("requester_pays", mode="before")
    @classmethod
    def _project_number(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    @field_validator("tiledb_config", mode="before")
    @classmethod
    def _dotted(cls, value: Any) -> Any:
        """TOML reads `sm.tile_size = 1` as nested tables, and TileDB wants the dotted key with a text value."""
        if not isinstance(value, dict):
            return value
        flat = {}
        for key, item in value.items():
            if isinstance(item, dict):
                flat.update({f"{key}.{inner}": text for inner, text in cls._dotted(item).items()})
            else:
                flat[key] = str(item).lower() if isinstance(item, bool) else item
        return flat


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


class SourceSpec(SourceOptions):
    path: str = Field(min_length=1)
    id: str | None = Field(default=None, min_length=1)
    _secrets: UrlSecrets = UrlSecrets()

    @property
    def secrets(self) -> UrlSecrets:
        """What was taken out of `path`."""
        return self._secrets

    def with_secrets(self, secrets: UrlSecrets) -> "SourceSpec":
        spec = self.model_copy()
        spec._secrets = secrets
        return spec

    @model_validator(mode="wrap")
    @classmethod
    def _without_secrets(cls, data: Any, validate: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("path"), str):
            return validate(data)
        path, secrets = split_secrets(data["path"])
        spec = validate({**data, "path": path})
        spec._secrets = secrets
        return spec


def named_beside(spec: SourceSpec, path: str) -> SourceSpec:
    """For a table that one of a source's options names. A signed URL has secrets of its own."""
    return SourceSpec.model_validate({**spec.model_dump(), "path": path if is_url(path) else os.path.expanduser(path)})


def is_url(path: str) -> bool:
    return path.startswith((*_BUCKETS, _HUB, *_WEB))


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def in_bucket(path: str) -> bool:
    return path.startswith(_BUCKETS)


def on_hub(path: str) -> bool:
    return path.startswith(_HUB)


def is_listable(url: str) -> bool:
    """A web server is not."""
    return in_bucket(url) or on_hub(url)


def split_root(url: str) -> tuple[str, str]:
    """The URL of its bucket, host or repository, and the key within that."""
    if not on_hub(url):
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.strip("/").partition("/")
        return f"{scheme}://{bucket}", key
    if not (match := _HUB_URL.fullmatch(url)):
        raise DataError("it names no dataset on the Hub; write hf://datasets/OWNER/NAME[@REVISION]/PATH")
    return match[1], (match[2] or "").strip("/")


def split_secrets(path: str) -> tuple[str, UrlSecrets]:
    """The path as it may be shown, and the rest of it."""
    if not (match := _WEB_URL.fullmatch(path)):
        return path, UrlSecrets()
    scheme, login, place, query = match.groups("")
    return scheme + place, UrlSecrets(login, query)
