"""`cellfeed audit`: a dry run of a stream, from obs alone."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import click
import numpy as np

import cellfeed
from cellfeed._cli import report
from cellfeed._cli.common import cells, ordered, parts_of, remote
from cellfeed._cli.gene_list import read_gene_list
from cellfeed._client import Client
from cellfeed._connection import Connection
from cellfeed._options import Order, Shuffle, Split
from cellfeed._query import needs_matrix
from cellfeed_proto.errors import Error, need, some
from cellfeed_proto.native import Array

_MOST_LABELS = 1_000
_READ_CELLS = 1 << 16
_ROWS, _DETECTED = "feed_index", "feed_detected"


@remote
@cells
@ordered
@click.option(
    "--label", "columns", multiple=True, metavar="COLUMN", help="A column to audit. [default: all with labels]"
)
@click.option("--batch-size", default=512, show_default=True)
@click.option("--world-size", default=1, show_default=True)
@click.option("--drop-last", is_flag=True)
@click.option("--seed", default=0)
@click.option("--split", metavar="PARTS", help="train=0.9,val=0.1, or the parts as JSON. The first one is streamed.")
@click.option("--split-by", metavar="COLUMN")
@click.option("--genes", metavar="FILE", help="Gene names, in a column or a row, whose coverage to check.")
@click.option(
    "--max-length", type=click.IntRange(1), help="The most tokens a cell. Shows the padding, as --bucket-by does."
)
@click.option("--cells", "most", type=click.IntRange(1), default=1_000_000, show_default=True, help="The most to draw.")
@click.option("--plot", metavar="FILE", help="Draw the report as a PNG, SVG or PDF.")
def audit(connection: Connection, as_json: bool, plot: str | None, **options: Any) -> None:
    """Check mixing, class shares, splits, gene coverage and dropped cells before training."""
    figures = need("matplotlib.figure", "plot", "--plot") if plot else None
    found = _audit(connection, **options)
    if figures is not None and plot:
        _draw(figures.Figure(figsize=(13, 4.5), layout="constrained"), found, plot)
    (report.show_json if as_json else _show)(found)


def _audit(
    connection: Connection, dataset: str | None, layer: str, where: str | None, order: Order, columns: tuple[str, ...],
    batch_size: int, world_size: int, drop_last: bool, seed: int, split: str | None, split_by: str | None,
    genes: str | None, most: int, max_length: int | None,
) -> dict[str, Any]:  # fmt: skip
    client = Client(connection)
    about = client.describe(dataset)
    if split_by and not split:
        raise Error("--split-by needs the parts; give --split")
    parts = parts_of(split) if split else {}
    splits = {name: Split(name, parts, split_by) for name in parts}
    matrix = layer if layer != "X" or any(entry["name"] == "X" for entry in about["layers"]) else None
    if genes is not None and matrix is None:
        raise Error("--genes needs a matrix, and the dataset has no X; name one with --layer")
    kinds = {column["name"]: column["type"] for column in about["columns"]}
    if numbers := [name for name in columns if kinds.get(name, "labels") != "labels"]:
        raise Error(f"--label {some(numbers)} holds no labels; name a text or categorical column")

    def open_stream(**options: Any) -> Any:
        defaults: dict[str, Any] = {
            "batch_size": batch_size,
            "rank": 0,
            "world_size": 1,
            "split": next(iter(splits.values()), None),
        }
        # A filter on totals or shares needs the matrix; nothing else here does.
        bucket_by = getattr(options.get("order"), "bucket_by", None)
        defaults["layer"] = matrix if needs_matrix(where) or needs_matrix(bucket_by) else None
        return cellfeed.RemoteDataset(
            connection, dataset, where=where, seed=seed, layout="scipy", **{**defaults, **options}
        )

    plain = open_stream(obs=list(columns) or [name for name, kind in kinds.items() if kind == "labels"])
    labels = {name: found for name, found in plain.categories.items() if columns or 1 < len(found) <= _MOST_LABELS}

    def draw(how: Order) -> dict[str, Array]:
        """The codes of an epoch's first batches, which between them are every rank's."""
        size = max(1, min(most, _READ_CELLS) // batch_size) * batch_size
        batches = list(islice(open_stream(obs=list(labels), order=how, batch_size=size), -(-most // size)))
        codes = {name: np.concatenate([batch["obs"][name] for batch in batches]) + 1 for name in labels}
        return {**codes, _ROWS: np.concatenate([batch["index"] for batch in batches])}

    if isinstance(order, Shuffle) and order.block_size == "auto":
        chosen = open_stream(order=order, layer=matrix).state_dict()["order"]
        order = replace(order, block_size=chosen["block_size"], window=chosen["window"])
    asked = open_stream(order=order, world_size=world_size, drop_last=drop_last)
    length = len(open_stream(order=order, batch_size=getattr(order, "size", 1))) * getattr(order, "size", 1)
    streamed, shuffled = draw(order), draw(Shuffle(1))
    tables = {
        name: client.obs(dataset, [*labels] or ["feed_source"], where=where, split=part, layer=matrix)
        for name, part in splits.items()
    }
    draws, padding = {"streamed": streamed}, {}
    if isinstance(order, Shuffle) and order.bucket_by:
        draws["without buckets"] = draw(Shuffle(order.block_size, order.window))
    if matrix and (len(draws) > 1 or max_length):
        lengths = client.obs(dataset, [_DETECTED], where=where, layer=matrix)
        padding = {name: _padding(lengths, drawn[_ROWS], batch_size, max_length) for name, drawn in draws.items()}
    mixing = {name: _mixing(found, streamed[name], shuffled[name], batch_size) for name, found in labels.items()}
    for name in labels if len(draws) > 1 else ():
        mixing[name]["entropy_without_buckets"] = float(entropies(draws["without buckets"][name], batch_size).mean())
    per_epoch = len(asked) * batch_size * world_size if drop_last else length
    return {
        "dataset": about["name"],
        "order": repr(order),
        "cells": {
            "in_dataset": about["n_cells"],
            "selected": plain.n_cells,
            "per_epoch": per_epoch,
            "dropped_by_selection": about["n_cells"] - plain.n_cells,
            "dropped_by_drop_last": length - per_epoch,
            "steps_per_rank": len(asked),
        },
        "labels": mixing,
        "padding": padding,
        "splits": {name: len(table) for name, table in tables.items()},
        "overlaps": [_overlap(pair, tables, labels) for pair in combinations(tables, 2)],
        "gene_coverage": _coverage(open_stream, matrix, genes) if matrix else {},
    }


def entropies(codes: Array, batch_size: int) -> Array:
    """Each full batch's entropy in bits; or, if there is none, that of the one short batch."""
    size = min(batch_size, len(codes))
    batches = len(codes) // size
    pairs, counts = np.unique(
        np.arange(batches * size) // size * (codes.max() + 1) + codes[: batches * size], return_counts=True
    )
    return np.bincount(pairs // (codes.max() + 1), -counts / size * np.log2(counts / size), batches)


def _mixing(labels: list[Any], streamed: Array, shuffled: Array, batch_size: int) -> dict[str, Any]:
    bits, ceiling = entropies(streamed, batch_size), float(entropies(shuffled, batch_size).mean())
    shares = [np.bincount(codes, minlength=len(labels) + 1) / len(codes) for codes in (shuffled, streamed)]
    return {
        "entropy": float(bits.mean()),
        "entropy_deviation": float(bits.std()),
        "true_shuffle_entropy": ceiling,
        "entropy_ratio": float(bits.mean()) / ceiling if ceiling else 1.0,
        "shares": [
            {"label": label, "selected": float(selected), "streamed": float(drawn)}
            for label, selected, drawn in zip([None, *labels], *shares, strict=True)
            if selected or drawn
        ],
    }


def _padding(lengths: Any, rows: Array, batch_size: int, max_length: int | None) -> float:
    """The share of tokens that pad each batch to its longest cell, at a token for each non-zero gene."""
    tokens = lengths[_DETECTED].to_numpy()[np.searchsorted(lengths[_ROWS].to_numpy(), rows)].clip(0, max_length)
    starts = np.arange(0, len(tokens), batch_size)
    padded = np.maximum.reduceat(tokens, starts) @ np.diff(starts, append=len(tokens))
    return float(1 - tokens.sum() / padded) if padded else 0.0


def _overlap(pair: tuple[str, str], tables: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
    one, other = (tables[name] for name in pair)
    shared = {
        name: len({*one[name].unique().drop_null().to_pylist()} & {*other[name].unique().to_pylist()})
        for name in labels
    }
    return {"parts": pair, "cells": len(np.intersect1d(one["feed_index"], other["feed_index"], True)), "labels": shared}


def _coverage(open_stream: Any, layer: str, path: str | None) -> dict[str, float]:
    genes = None if path is None else read_gene_list(path)
    stream = open_stream(
        layer=layer, genes=genes, unknown_genes="zero", obs=["feed_source"], order=cellfeed.Sequential()
    )
    if absent := np.array(stream.genes)[~stream.measured.any(0)].tolist():
        click.echo(f"warning: no source has {some(absent)}", err=True)
    return dict(zip(stream.categories["feed_source"], stream.measured.mean(1).tolist(), strict=True))


def _show(found: dict[str, Any]) -> None:
    report.show(f"order: {found['order']}", "")
    report.show(
        report.table(("cells", ""), ((name.replace("_", " "), count) for name, count in found["cells"].items()))
    )
    mixing = [
        (
            name,
            f"{x['entropy']:.3f} ± {x['entropy_deviation']:.3f}",
            f"{x['true_shuffle_entropy']:.3f}",
            f"{x['entropy_ratio']:.1%}",
            *([f"{x['entropy_without_buckets']:.3f}"] if "entropy_without_buckets" in x else []),
        )
        for name, x in found["labels"].items()
    ]
    unbucketed = ["without buckets"] * any("entropy_without_buckets" in x for x in found["labels"].values())
    report.show("", report.table(("column", "bits a batch", "true shuffle", "ratio", *unbucketed), mixing))
    if found["padding"]:
        report.show("", report.table(("padding", ""), ((k, f"{v:.1%}") for k, v in found["padding"].items())))
    for name, entry in found["labels"].items():
        shares = sorted(entry["shares"], key=lambda share: -share["selected"])[:12]
        rows = [(share["label"], f"{share['selected']:.1%}", f"{share['streamed']:.1%}") for share in shares]
        report.show("", report.table((report.literal(name), "selected", "streamed"), rows))
    if found["splits"]:
        report.show("", report.table(("part", "cells"), found["splits"].items()))
    for overlap in found["overlaps"]:
        shared = ", ".join(f"{count:,} of {name}" for name, count in overlap["labels"].items())
        report.show(f"{' and '.join(overlap['parts'])} share {overlap['cells']:,} cells; labels: {shared}")
    coverage = sorted(found["gene_coverage"].items(), key=lambda item: item[1])[:20]
    report.show(
        "",
        report.table(("source (least covered first)", "genes"), ((name, f"{share:.1%}") for name, share in coverage)),
    )


def _draw(figure: Any, found: dict[str, Any], path: str) -> None:
    def bars(axes: Any, title: str, names: list[Any], series: dict[str, list[float]]) -> None:
        height = 0.8 / len(series)
        for place, (label, values) in enumerate(series.items()):
            axes.barh(np.arange(len(names)) + (place + 0.5) * height - 0.4, values, height, label=label)
        axes.set_yticks(range(len(names)), [str(name)[:40] for name in names], parse_math=False)
        axes.set_title(title, parse_math=False)
        axes.invert_yaxis()
        if len(series) > 1:
            axes.legend()

    mixing, classes, genes = figure.subplots(1, 3)
    columns = dict(islice(found["labels"].items(), 20))
    series = {"streamed": "entropy", "true shuffle": "true_shuffle_entropy"}
    bars(
        mixing,
        "Label entropy, bits a batch",
        [*columns],
        {k: [x[v] for x in columns.values()] for k, v in series.items()},
    )
    for name, entry in islice(columns.items(), 1):
        shares = sorted(entry["shares"], key=lambda share: -share["selected"])[:20]
        series_of = {key: [share[key] for share in shares] for key in ("streamed", "selected")}
        bars(classes, f"Shares of {name}", [share["label"] for share in shares], series_of)
    coverage = dict(sorted(found["gene_coverage"].items(), key=lambda item: item[1])[:20])
    bars(genes, "Share of genes measured", [*coverage], {"": [*coverage.values()]})
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise Error(f"--plot {path}: {error}; give a writable .png, .svg or .pdf") from None
