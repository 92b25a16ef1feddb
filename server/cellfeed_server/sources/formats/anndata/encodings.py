"""How AnnData says what an element is, and how it names the members of a mapping or data frame."""

import re
from typing import Any, NamedTuple

from cellfeed_proto.errors import DataError, short
from cellfeed_server.sources.formats.anndata.tree import Node

# The newest version of each encoding that cellfeed reads.
_NEWEST = {
    **dict.fromkeys(("anndata", "raw", "null", "csr_matrix", "csc_matrix"), (0, 1, 0)),
    **dict.fromkeys(("nullable-integer", "nullable-boolean", "nullable-string-array"), (0, 1, 0)),
    **dict.fromkeys(("array", "string-array", "rec-array", "string", "numeric-scalar"), (0, 2, 0)),
    "categorical": (0, 2, 0),
    "dict": (0, 2, 0),
    "dataframe": (0, 3, 0),
}
_DEEPEST = 8


class FrameLayout(NamedTuple):
    """Where a data frame's parts lie in its group."""

    row_names: str | None
    columns: dict[str, str]


def scalar(node: Node, name: str) -> Any:
    """An attribute of one value. R writes those as arrays of one."""
    value = node.attr(name)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def encoding_of(node: Node) -> str | None:
    """An element's encoding; None in files older than encodings. Raises if cellfeed does not know it."""
    kind = scalar(node, "encoding-type")
    if not kind:
        return None
    version = scalar(node, "encoding-version") or "0"
    numbered = re.fullmatch(r"\d+(\.\d+)*", str(version))
    if kind not in _NEWEST or not numbered or tuple(map(int, numbered[0].split("."))) > _NEWEST[kind]:
        raise DataError(
            f"{node.path.lstrip('/') or 'it'} has the unknown encoding {short(kind)}, version {short(version)}, "
            "which is newer than cellfeed or not for it; upgrade cellfeed, or save it as anndata 0.12 does"
        )
    return str(kind)


def members(group: Node) -> dict[str, str]:
    """Where each item of a mapping lies in its group."""
    if encoding_of(group) == "dict" and scalar(group, "encoding-version") == "0.2.0":
        return {name: f"item_{i}" for i, name in enumerate(_listed(group, "dict:keys", "keys"))}
    return {name: name for name in _elements(group)}


def frame_layout(group: Node) -> FrameLayout:
    if encoding_of(group) == "dataframe" and scalar(group, "encoding-version") == "0.3.0":
        names, place = _listed(group, "df:columns", "columns"), scalar(group, "df:index")
        columns = {name: f"column_{i}" for i, name in enumerate(names) if i != place}
        return FrameLayout(None if place is None else f"column_{place}", columns)
    index, order = str(scalar(group, "_index") or "_index"), group.attr("column-order")
    if order is None:
        order = [name for name in _elements(group) if name.split("/")[0] not in (index, "__categories")]
    return FrameLayout(index, {str(name): str(name) for name in ([order] if isinstance(order, str) else order)})


def _listed(group: Node, attribute: str, array: str) -> list[str]:
    names = group.attr(attribute)
    return [str(name) for name in (group[array].values().to_pylist() if names is None else names)]


def _elements(group: Node, depth: int = 0) -> list[str]:
    """The names in a group. A name with `/` in it was written as groups within groups, and is put together again."""
    found = []
    for name in group.names():
        try:
            child = group[name]
            inner = _elements(child, depth + 1) if depth < _DEEPEST and _is_bare_group(child) else []
        except (DataError, ValueError):
            inner = []  # Whoever opens the element meets the fault again, and loses only that element.
        found += [f"{name}/{rest}" for rest in inner] or [name]
    return found


def _is_bare_group(node: Node) -> bool:
    if not node.is_group or node.attr("encoding-type") or node.attr("h5sparse_format"):
        return False
    return not {"indptr", "codes", "mask"} & set(node.names())
