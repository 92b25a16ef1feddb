"""A description's warnings: each thing once, however many sources or layers it is true of, and the gravest first."""

from collections.abc import Iterator

from cellfeed_proto.errors import some
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import repeated
from cellfeed_server.dataset.work import Work
from cellfeed_server.query import advice, cautions

_LEFT_OUT = "skip_bad left out "
_MOST_OF_ONE_CAUSE = 5
_NAMED = 3  # Sources or columns in one warning.


def ranked_warnings(dataset: Dataset, description: pb.DescribeResponse, read_errors: list[str]) -> list[str]:
    """Lost or doubled cells and wrong values come first, then what a query may stumble on, and remarks last."""
    main = [name for name in dataset.layers if name == "X"]
    about_main, about_others = _about_layers(dataset, main), _about_layers(dataset, list(dataset.layers))
    ranked = [
        *_by_cause([str(note) for note in dataset.findings if note.subject]),
        *cautions.about_same_cells(dataset, dataset.members, Work()),
        *about_main.values(),
        *_unserved_counts(dataset),
        *_source_findings(dataset, can_be_wrong=True),
        *read_errors,
        *_alike_columns(dataset, description),
        *(text for fault, text in about_others.items() if fault not in about_main),
        *_repeated_genes(dataset),
        *(str(note) for note in dataset.findings if not note.subject),
        *_source_findings(dataset, can_be_wrong=False),
    ]
    return list(dict.fromkeys(ranked))


def _by_cause(findings: list[str]) -> Iterator[str]:
    """Many sources that are left out for one cause share a warning."""
    causes: dict[str, list[str]] = {}
    for text in findings:
        cause = text.removeprefix(_LEFT_OUT).partition(": ")[2] if text.startswith(_LEFT_OUT) else text
        causes.setdefault(cause, []).append(text)
    for texts in causes.values():
        if len(texts) > _MOST_OF_ONE_CAUSE:
            yield f"{texts[0]} (and {len(texts) - 1:,} more sources for this cause)"
        else:
            yield from texts


def _about_layers(dataset: Dataset, layers: list[str]) -> dict[str, str]:
    """By the text without its layer's name. Layers mostly share a var, and so its faults."""
    found: dict[str, str] = {}
    for name in layers:
        for text in cautions.about_layer(dataset, name, dataset.members):
            found.setdefault(text.replace(f"layer {name!r}", "", 1), text)
    return found


def _unserved_counts(dataset: Dataset) -> Iterator[str]:
    holders: dict[str, list[str]] = {}
    for member in dataset.members:
        if member.spec.layer is None and (layer := advice.counts_layer(member)) is not None:
            holders.setdefault(layer, []).append(member.id)
    for layer, ids in holders.items():
        yield f"{some(ids, _NAMED)}: the counts are in {layer!r}, not in X; to serve them as X, set layer = {layer!r}"


def _source_findings(dataset: Dataset, can_be_wrong: bool) -> Iterator[str]:
    holders: dict[str, dict[str, None]] = {}
    for member in dataset.members:
        for note in member.source.findings:
            if (note.subject is not None) == can_be_wrong:
                holders.setdefault(str(note), {})[member.id] = None
    for text, ids in holders.items():
        yield f"{some(ids, _NAMED) if len(ids) > 1 else next(iter(ids))}: {text}"


def _alike_columns(dataset: Dataset, description: pb.DescribeResponse) -> Iterator[str]:
    if alike := list(advice.alike_columns(dataset, description.columns).items()):
        shown = "; ".join(f"{some(others, _NAMED)} like {name!r}" for name, others in alike[:_NAMED])
        more = f"; and {len(alike) - _NAMED:,} more" * (len(alike) > _NAMED)
        yield f"some columns look like the same one ({shown}{more}); if they are, join them with the option rename"


def _repeated_genes(dataset: Dataset) -> Iterator[str]:
    if "X" in dataset.layers and (axis := dataset.layers["X"].axis).identical and (twice := repeated(axis.names)):
        yield f"several columns are named {some(twice)}; they stay apart unless genes= asks for them"
