"""What a user may say about one source."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from cellfeed_server.config.urls import UrlSecrets, split_secrets


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


def listed(value: Any) -> Any:
    """Lets one text stand for a list of one."""
    return [value] if isinstance(value, str) else value


Constant = bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | float | str
PARQUET_OPTIONS = ("gene_column", "value_column", "name_column", "gene_table", "token_column", "marker_token")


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
    gene_table: str | None = Field(default=None, min_length=1, repr=False)  # It may be a signed URL.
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
