"""The record of what a model was trained on, and the options that give the same columns and codes again."""

import dataclasses
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

from cellfeed import _checks as check
from cellfeed import _migrations
from cellfeed._batch.assembler import BatchColumn, wanted_columns
from cellfeed._options import Labels, Neighbors, Sequential, Split, Text
from cellfeed._sources import endings
from cellfeed._steps.own import Map
from cellfeed._steps.pipeline import STEPS
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import CELLS, MATRIX, Finding, Subject
from cellfeed_proto.v1 import feed_pb2 as pb

FORMAT = 1
ZEROS_ARE_MEANT = ("unmeasured_genes", "unmeasured_features", "low_coverage")  # By a caller's own unknown_genes="zero".
_KINDS = {kind.__name__: kind for kind in (Labels, Text, Neighbors, *STEPS)}
_FORM = ("batch_size", "layer", "obs", "layers", "obsm", "preprocess", "layout", "dtype", "seed")


def _written(option: Any) -> dict[str, Any]:
    fields = {entry.name: getattr(option, entry.name) for entry in dataclasses.fields(option)}
    if isinstance(option, Labels):
        fields["vocab"] = list(fields["vocab"].items())  # JSON would turn labels that are numbers into text.
    if isinstance(option, Map):
        fields["function"] = option.name
    fields.pop("sampler", None)
    return {"kind": type(option).__name__, **fields}


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return [_read(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = {name: item for name, item in value.items() if name != "kind"}
    return _KINDS[value["kind"]](**{**fields, "vocab": dict(fields["vocab"])} if "vocab" in fields else fields)


def record(
    name: str, identity: Mapping[str, Any], held: Mapping[str, Any], optional: Mapping[str, Any]
) -> dict[str, Any]:
    """`identity` is that of a saved state. The empty entries of `optional` are left out."""
    whole = {
        "version": FORMAT,
        "dataset": name,
        "fingerprint": identity["fingerprint"],
        "selection": identity["selection"],
        **{key: value for key, value in optional.items() if value},
        **held,
    }
    return json.loads(json.dumps(whole, default=_written))


def options(saved: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Which cells, their order, and the steps that hide some of a cell belong to training, and are not carried over."""
    if isinstance(saved, Mapping) and saved.get("version", FORMAT) != FORMAT:
        raise Error(
            f"the record has format version {short(saved['version'])}, and this cellfeed reads {FORMAT}; upgrade it"
        )
    try:
        recorded = dict(saved["options"])
        own = next((step["function"] for step in recorded["preprocess"] if step["kind"] == "Map"), None)
        recorded["preprocess"] = [step for step in recorded["preprocess"] if step["kind"] != "Map"]
        found = {name: _read(recorded[name]) for name in _FORM}
        found["neighbors"] = _read(recorded.get("neighbors"))
        steps = [kept for step in found["preprocess"] if (kept := step.for_inference()) is not None]
        genes = saved["genes"] or None
        labels = saved["labels"]
        if "features" in saved:
            found["modalities"] = saved["features"]
        _recorded_split(saved)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Error(f"{short(saved)} is not a provenance record; pass what provenance() returned") from None
    found["preprocess"] = steps
    trained = wanted_columns(found["obs"])
    result = {**found, "order": Sequential(), "unknown_genes": "zero", **overrides}
    if own is not None:
        result["preprocess"] = _with_own_step(steps, own, overrides)
    if overrides.get("unknown_genes") == "zero":
        result["allow"] = [*check.allowed(overrides.get("allow")), *ZEROS_ARE_MEANT]
    result.setdefault("genes", genes if result["layer"] is not None else None)
    result["obs"] = []
    for name, column in wanted_columns(overrides.get("obs", found["obs"])).items():
        column = trained.get(name, column) if isinstance(column, str) else column
        result["obs"].append(
            Labels(name, labels[name], unknown=-1) if isinstance(column, str) and name in labels else column
        )
    return result


def _with_own_step(recorded: list[Any], name: str, overrides: Mapping[str, Any]) -> list[Any]:
    """A record holds only the name of a Map's function. A lone Map takes its place; other steps replace them all."""
    if "preprocess" not in overrides:
        raise Error(
            f"the record's steps end in Map({name}), whose code it cannot hold; pass preprocess=[Map({name})], "
            "which follows the recorded steps"
        )
    given = list(check.items("preprocess", overrides["preprocess"]))
    return [*recorded, given[0].for_inference()] if [type(step) for step in given] == [Map] else given


def _recorded_split(saved: Mapping[str, Any]) -> Split | None:
    if (split := saved["options"].get("split")) is None:
        return None
    split = _migrations.current_split(split)
    return Split(split["name"], split["parts"], split["by"], split["seed"], split["missing"], split["by_cell"])


def other_split(saved: Mapping[str, Any], split: Split | None, prepared: pb.Prepared) -> Iterator[Finding]:
    """Only the parts of one and the same split are sure to have no cell in common."""
    if split is None:
        return
    fingerprint = prepared.digests.get("data")  # A server that refuses the query gives none.
    same_data = saved.get("fingerprint") == fingerprint
    if (trained := _recorded_split(saved)) is None:
        if same_data and saved.get("selection") == "all":
            cause = f"the record has no split and took every cell of this data, so {split.name!r} holds out none"
            yield Finding("other_split", cause, "train on one part of a split, or evaluate on other data", CELLS)
        return
    now = _rule(split)
    then = _rule(trained)
    if name := next((name for name in now if now[name] != then[name]), None):
        cause = (
            f"the split has {name}={short(getattr(split, name), 200)} and the record's has "
            f"{short(getattr(trained, name), 200)}, so its part {split.name!r} may hold cells of the record's "
            f"{trained.name!r}"
        )
        yield Finding(
            "other_split", cause, "give the record's parts, by and seed, and narrow a part with where=", CELLS
        )
    elif fingerprint and not same_data and (moved := _moved_ids(split, saved.get("ids"), list(prepared.sources))):
        cause = (
            f"the split rests on source ids, and the record's may have been other ones than {some(moved, 3)}, "
            f"so its part {split.name!r} may hold cells of the record's {trained.name!r}"
        )
        remedy = 'serve with the ids of then, such as ids = "name", or pass sources=state["sources"] from that training'
        yield Finding("other_split", cause, remedy, CELLS)


def rests_on_ids(split: Split | None) -> bool:
    return split is not None and not {"feed_source", "feed_cell"}.isdisjoint(check.texts("by", split.by))


def _moved_ids(split: Split, recorded: list[str] | None, served: list[str]) -> list[str]:
    """The served ids that may be recorded ones with more folders, or with fewer."""
    if not rests_on_ids(split):
        return []
    if recorded is None:
        return _migrations.ids_unlike_names(served)
    gone = set(recorded) - set(served)
    shortened = set(endings(gone))
    return [name for name in served if name in shortened or not gone.isdisjoint(endings([name]))]


def _rule(split: Split) -> dict[str, Any]:
    parts = {name: set(part) if isinstance(part, list) else part for name, part in split.parts.items()}
    return {"parts": parts, "by": split.by, "seed": split.seed, "missing": split.missing, "by_cell": split.by_cell}


def absent_genes(prepared: pb.Prepared) -> Iterator[Finding]:
    """Those that no source has. The server refuses a selected source that lacks most."""
    held = reduce(operator.or_, map(int.from_bytes, prepared.measured), 0).bit_count()
    if absent := len(prepared.genes) - held:
        yield Finding("low_coverage", f"it lacks {absent:,} of the record's genes, which are zero", "", MATRIX)


def new_labels(columns: Iterable[BatchColumn]) -> Iterator[Finding]:
    for column in columns:
        if column.unknown:
            cause = f"{column.name!r} has new labels, which get no code of their own: {some(column.unknown)}"
            yield Finding("new_labels", cause, "", Subject("column", column.name))
