"""Settings as the text of a config file. `tomllib` only reads."""

import json
import os
import re
from typing import Any

from cellfeed_server.config.options import split_secrets
from cellfeed_server.config.settings import PATH_KEYS


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml_value(name)


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(setting(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")  # TOML also forbids a bare DEL.


def comment(text: str) -> str:
    """One line, whatever the text holds."""
    return "# " + "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def setting(key: str, value: Any, why: str = "") -> str:
    return f"{toml_key(key)} = {_toml_value(value)}" + (f"  {comment(why)}" if why else "")


def portable(settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """Settings for a file in `folder`: paths work from there, and what may be a credential is left out."""

    def moved(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [portable(item, folder) if isinstance(item, dict) else moved(key, item) for item in value]
        if key == "relabel":
            return {column: _path_from_folder(path, folder) for column, path in value.items()}
        return _path_from_folder(value, folder) if key in PATH_KEYS else value

    return {key: moved(key, value) for key, value in settings.items() if value is not None and key != "tiledb_config"}


def _path_from_folder(path: str, folder: str) -> str:
    """Relative only inside the folder, since `..` leads elsewhere from a folder that is a link."""
    if "://" in path:
        return split_secrets(path)[0]
    inner = os.path.abspath(os.path.expanduser(path)).removeprefix(os.path.join(folder, ""))
    return os.path.join(os.curdir, inner) if inner.startswith("~") else inner
