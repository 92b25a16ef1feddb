"""The server's settings: cellfeed.toml, manifests and flags, all checked by the same models."""

import json
import os
import re
import tomllib
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, Field, ValidationError, model_validator

from cellfeed_proto.errors import Error, guess, nearest, short
from cellfeed_proto.files import CERTIFICATE, KEY, TOKENS, read_text
from cellfeed_proto.findings import check_codes
from cellfeed_server.config.options import SourceOptions, SourceSpec, Strict, is_url, listed, split_secrets
from cellfeed_server.config.sheets import plain_header, read_sheet, typed
from cellfeed_server.naming import naming

FORMAT = 2
Model = TypeVar("Model", bound=BaseModel)
Paths = Annotated[list[str], BeforeValidator(listed)]
PATH_KEYS = {
    "path",
    "paths",
    "manifest",
    "obs_file",
    "cell_table",
    "gene_table",
    "gene_map",
    "cache_dir",
    "credentials",
    "token_file",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
}
_BY_COLUMN = ("rename", "constants")  # Their keys are columns. A source's entries add to its dataset's.
_CONSTANT = "obs."  # Begins the heading of a manifest's column of constants.
_HEADINGS = (*SourceSpec.model_fields, "options")


class JoinedTable(Strict):
    path: str = Field(min_length=1)
    on: str = Field(default="feed_name", min_length=1)
    prefix: str = ""


def _tables(value: Any) -> Any:
    """Lets a path stand for a table, and one table for a list of one."""
    items = value if isinstance(value, list) else [value]
    return [{"path": item} if isinstance(item, str) else item for item in items]


def _known_codes(codes: list[str]) -> list[str]:
    check_codes(codes)
    return codes


class Entry(NamedTuple):
    """A path as it was given, which may hold many sources."""

    spec: SourceSpec
    root: str  # Where its id counts from.


class DatasetConfig(SourceOptions):
    """Source options given here are the defaults for every source."""

    paths: Paths = []
    manifest: str | None = None
    sources: list[SourceSpec] = []
    join: Literal["union", "intersection"] = "union"
    obs_file: Annotated[list[JoinedTable], BeforeValidator(_tables)] = []
    relabel: dict[str, str] = {}
    obs_key: str | None = None
    skip_bad: bool = False
    ids: Literal["name", "path"] = "path"
    allow: Annotated[list[str], BeforeValidator(listed), AfterValidator(_known_codes)] = []

    def entries(self) -> list[Entry]:
        entries = []
        for path in self.paths:
            is_manifest = path.lower().endswith((".csv", ".tsv", ".json")) and os.path.isfile(path)
            entries += _listed_in(path) if is_manifest else [_alone(validated(SourceSpec, {"path": path}, "PATH"))]
        entries += _listed_in(self.manifest) if self.manifest else []
        entries += map(_alone, self.sources)
        shared = {name: getattr(self, name) for name in self.model_fields_set & set(SourceOptions.model_fields)}
        return [Entry(_with_defaults(spec, shared), root) for spec, root in entries]


def _with_defaults(spec: SourceSpec, shared: dict[str, Any]) -> SourceSpec:
    update = {name: value for name, value in shared.items() if name not in spec.model_fields_set}
    update |= {name: shared[name] | getattr(spec, name) for name in _BY_COLUMN if name in shared}
    return spec.model_copy(update=update)


def _alone(spec: SourceSpec) -> Entry:
    return Entry(spec, spec.path)


def _listed_in(manifest: str) -> list[Entry]:
    return [Entry(spec, os.path.dirname(os.path.abspath(manifest))) for spec in read_manifest(manifest)]


class ServerConfig(Strict):
    listen: str = "127.0.0.1:50051"
    memory: ByteSize | None = Field(default=None, ge=1 << 20)
    cache_dir: str | None = None
    cache_size: ByteSize | None = None
    scratch_size: ByteSize | None = None
    threads: int | None = Field(default=None, ge=1, le=256)
    metrics: str | None = None
    health: str | None = None
    credentials: str | None = None
    token_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    no_auth: bool = False
    no_tls: bool = False
    drain: float = Field(default=5.0, ge=0, le=86_400)

    @model_validator(mode="before")
    @classmethod
    def _with_credentials(cls, data: Any) -> Any:
        """The folder's files are the defaults of three other keys."""
        if not isinstance(data, dict) or not isinstance(data.get("credentials"), str):
            return data
        files = {"token_file": TOKENS, "tls_cert": CERTIFICATE, "tls_key": KEY}
        return {key: os.path.join(data["credentials"], name) for key, name in files.items()} | data


class Config(Strict):
    version: int = FORMAT
    server: ServerConfig = ServerConfig()
    datasets: dict[str, DatasetConfig] = {}


def validated(model: type[Model], data: Any, where: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors()
        problem = next((item for item in problems if item["type"] == "extra_forbidden"), problems[0])
    location = [str(part) for part in problem["loc"]]
    name = ".".join(location)
    if problem["type"] == "extra_forbidden":
        owner: Any = model
        for part in location[:-1]:
            owners = {"server": ServerConfig, "datasets": DatasetConfig, "sources": SourceSpec, "obs_file": JoinedTable}
            owner = owners.get(part, owner)
        if owner is Config and location[-1] in ServerConfig.model_fields:
            raise Error(f"{where}: the key {name!r} belongs under [server]")
        raise Error(f"{where}: unknown key {name!r}; {nearest(location[-1], owner.model_fields)}")
    if problem["type"] == "missing":
        raise Error(f"{where}: {name!r} is missing; every source needs one")
    is_size = location[-1:] in (["memory"], ["cache_size"], ["scratch_size"])
    hint = "; give a size of 1MiB or more, such as 8GiB" if is_size else ""
    given = split_secrets(problem["input"])[0] if isinstance(problem["input"], str) else problem["input"]
    shown = "" if "tiledb_config" in location or isinstance(given, dict | list) else f" = {short(given)}"
    raise Error(f"{where}: {name or 'the entry'}{shown} is wrong: {problem['msg'].lower()}{hint}")


def _anchored(data: Any, folder: str, is_path: bool = False) -> Any:
    """Takes the paths in a file as relative to that file."""
    if isinstance(data, dict):
        return {key: _anchored_entry(key, value, folder) for key, value in data.items()}
    if isinstance(data, list):
        return [_anchored(value, folder, is_path) for value in data]
    if is_path and isinstance(data, str) and data and "://" not in data:
        return os.path.join(folder, os.path.expanduser(data))
    return data


def _anchored_entry(key: str, value: Any, folder: str) -> Any:
    """The keys of some tables are names that the user chose, and say nothing of their values."""
    if key in ("datasets", "relabel") and isinstance(value, dict):
        return {name: _anchored(item, folder, key == "relabel") for name, item in value.items()}
    return value if key in _BY_COLUMN else _anchored(value, folder, key in PATH_KEYS)


def read_config(path: str) -> dict[str, Any]:
    """A config file's checked contents, still as plain data so that flags can be laid over them."""
    with naming(path):
        try:
            data = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise Error(f"it is not valid TOML: {error}") from None
        if str(data.get("version", FORMAT)) not in map(str, range(1, FORMAT + 1)):
            raise Error(
                f"it has version {short(data['version'])}, and this cellfeed reads up to {FORMAT}; upgrade cellfeed"
            )
    data = _anchored(data, os.path.dirname(os.path.abspath(path)))
    validated(Config, data, path)
    return data


def read_manifest(path: str) -> list[SourceSpec]:
    with naming(split_secrets(path)[0]):
        if is_url(path):
            raise Error("a manifest is a local file, though it may list URLs; download it")
        entries = _json_entries(path) if path.lower().endswith(".json") else _sheet_entries(path)
        if not entries:
            raise Error("it lists no sources; add a row for each")
    specs = []
    for number, entry in enumerate(entries, 1):
        entry = {"path": entry} if isinstance(entry, str) else entry
        if isinstance(entry, dict) and isinstance(entry.get("options"), dict):
            entry = {**entry.pop("options"), **entry}
        anchored = _anchored(_with_constants(entry), os.path.dirname(os.path.abspath(path)))
        specs.append(validated(SourceSpec, anchored, f"{path}, entry {number}"))
    return specs


def _with_constants(entry: Any) -> Any:
    """Moves each `obs.NAME` into `constants`."""
    if not isinstance(entry, dict) or not isinstance(entry.get("constants", {}), dict):
        return entry
    found = {key.removeprefix(_CONSTANT): entry.pop(key) for key in list(entry) if key.startswith(_CONSTANT)}
    given = {name: value for name, value in found.items() if value is not None}
    return {**entry, "constants": entry.get("constants", {}) | given} if given else entry


def _heading(name: str) -> str:
    """The name of a constant keeps its case."""
    return _CONSTANT + name[len(_CONSTANT) :] if name.lower().startswith(_CONSTANT) else plain_header(name)


def _json_entries(path: str) -> list[Any]:
    try:
        data = json.loads(read_text(path))
    except ValueError as error:
        raise Error(f"it is not valid JSON: {error}") from None
    entries = data["sources"] if isinstance(data, dict) and set(data) == {"sources"} else data
    if not isinstance(entries, list):
        raise Error('it is not a list; write [{"path": ..., "id": ...}, ...]')
    return entries


def _sheet_entries(path: str) -> list[Any]:
    table, delimiter = read_sheet(path)
    names = [_heading(name) for name in table.column_names]
    if "path" not in names or len(set(names)) < len(names):
        first_line = [split_secrets(name)[0] for name in table.column_names]
        raise Error(f"its first line, {short(first_line)}, must be a header with one column 'path'")
    for place, name in enumerate(names):
        if name not in _HEADINGS and not name.startswith(_CONSTANT):
            remedy = f"to serve it with the cells, head it {_CONSTANT}{name or 'NAME'}; or else remove it"
            raise Error(f"its column {name!r} is no option; {guess(name, _HEADINGS) or remedy}")
        if name.startswith(_CONSTANT):
            table = table.set_column(place, name, typed(name, table[place].combine_chunks(), delimiter)[0])
    entries: list[dict[str, Any]] = []
    for row in table.rename_columns(names).to_pylist():
        entry = {name: value for name, value in row.items() if value not in ("", None)}
        for name in entry.keys() & {"feature_types", "numeric"}:
            entry[name] = re.split(r"\s*[|,;]\s*", entry[name])
        for name in entry.keys() & {"options", "tiledb_config", *_BY_COLUMN}:
            try:
                entry[name] = json.loads(entry[name])
            except ValueError:
                raise Error(
                    f'entry {len(entries) + 1}: {name} is not a JSON object; write {{"key": "value"}}'
                ) from None
        entries.append(entry)
    return entries
