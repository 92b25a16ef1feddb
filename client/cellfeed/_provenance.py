"""The record of what a model was trained on, and the options that give the same columns and codes again."""

import json
from collections.abc import Mapping
from typing import Any

from cellfeed._batch.columns import wanted_columns
from cellfeed._options import Labels, Sequential, Text, stored_fields
from cellfeed._preprocess import STAGES
from cellfeed_proto.errors import Error, short

FORMAT = 1
_KINDS = {kind.__name__: kind for kind in (Labels, Text, *STAGES)}
_FORM = ("batch_size", "layer", "obs", "layers", "obsm", "preprocess", "layout", "dtype", "seed")


def _written(option: Any) -> dict[str, Any]:
    fields = stored_fields(option)
    if isinstance(option, Labels):
        fields["vocab"] = list(fields["vocab"].items())  # JSON would turn labels that are numbers into text.
    return {"kind": type(option).__name__, **fields}


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return [_read(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = {name: item for name, item in value.items() if name != "kind"}
    return _KINDS[value["kind"]](**{**fields, "vocab": dict(fields["vocab"])} if "vocab" in fields else fields)


def record(
    name: str,
    identity: Mapping[str, Any],
    genes: list[str],
    labels: Mapping[str, list[Any]],
    options: Mapping[str, Any],
    features: Mapping[str, list[str]],
) -> dict[str, Any]:
    about = {
        "version": FORMAT,
        "dataset": name,
        "fingerprint": identity["fingerprint"],
        "selection": identity["selection"],
        **({"features": features} if features else {}),
    }
    return json.loads(json.dumps({**about, "genes": genes, "labels": labels, "options": options}, default=_written))


def options(saved: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Which cells, and their order, belong to training and are not carried over."""
    if isinstance(saved, Mapping) and saved.get("version", FORMAT) != FORMAT:
        raise Error(
            f"the record has format version {short(saved['version'])}, and this cellfeed reads {FORMAT}; upgrade it"
        )
    try:
        found = {name: _read(saved["options"][name]) for name in _FORM}
        genes, labels = saved["genes"] or None, saved["labels"]
        found |= {"modalities": saved["features"]} if "features" in saved else {}
    except (KeyError, TypeError, ValueError):
        raise Error(f"{short(saved)} is not a provenance record; pass what provenance() returned") from None
    trained = wanted_columns(found["obs"])
    result = {**found, "order": Sequential(), "unknown_genes": "zero", **overrides}
    result.setdefault("genes", genes if result["layer"] is not None else None)
    result["obs"] = []
    for name, column in wanted_columns(overrides.get("obs", found["obs"])).items():
        column = trained.get(name, column) if isinstance(column, str) else column
        result["obs"].append(
            Labels(name, labels[name], unknown=-1) if isinstance(column, str) and name in labels else column
        )
    return result
