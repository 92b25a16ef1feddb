"""An audit's numbers, under the keys that `--json` prints."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import click
import numpy as np

import cellfeed
from cellfeed import _checks as check
from cellfeed import _query
from cellfeed._cli.options import read_gene_list
from cellfeed._client import Client
from cellfeed._connection import Connection
from cellfeed._options import Labels, Order, Sequential, Shuffle, Split, Weighted
from cellfeed._query import CellSelection, needs_matrix
from cellfeed._transport.calls import prepare
from cellfeed_proto.errors import Error, some
from cellfeed_proto.findings import CODES, Finding, gathered
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

LEAST_COVERAGE = 0.8
_MOST_LABELS = 1_000
_READ_CELLS = 1 << 16
_ROWS, _DETECTED, _SOURCE = "feed_index", "feed_detected", "feed_source"
# The name ends with the word or its id, so `donor_age` and `sample_type` are not origins.
_ORIGIN = re.compile(
    r"(donor|patient|subject|individual|participant|animal|mouse|sample|specimen|orig.ident)s?"
    r"[ ._-]*(ids?|uuid|name|number)?$",
    re.IGNORECASE,
)
_CELL_TYPE = re.compile(r"cell[ ._-]*(type|state|class|ontology)|cluster|leiden|louvain|annotation", re.IGNORECASE)


@dataclass(frozen=True)
class Trial:
    """The stream to try out, as the command line gives it."""

    dataset: str | None
    layer: str
    cells: CellSelection
    order: Order
    columns: tuple[str, ...]
    batch_size: int
    world_size: int
    drop_last: bool
    seed: int
    genes: str | None
    most: int
    max_length: int | None
    allow: tuple[str, ...]

    @property
    def splits(self) -> dict[str, Split]:
        """Each part of the split. The first is streamed."""
        split = self.cells.split
        return {} if split is None else {name: replace(split, name=name) for name in split.parts}

    @property
    def split_by(self) -> tuple[str, ...]:
        return () if self.cells.split is None else check.texts("by", self.cells.split.by)


class DryRun:
    """`told` is what a trainer with the trial's options would be told. The numbers are taken despite it."""

    def __init__(self, connection: Connection, trial: Trial) -> None:
        self._client = Client(connection)
        self._trial = trial
        self.about = self._client.describe(trial.dataset)
        has_matrix = trial.layer != "X" or any(entry["name"] == "X" for entry in self.about["layers"])
        self.matrix = trial.layer if has_matrix else None
        if trial.genes is not None and not has_matrix:
            raise Error("--genes needs a matrix, and the dataset has no X; name one with --layer")
        kinds = {column["name"]: column["type"] for column in self.about["columns"]}
        whole = [name for name, kind in kinds.items() if kind.startswith(("int", "uint", "bool"))]
        if floats := [name for name in trial.columns if kinds.get(name, "labels") != "labels" and name not in whole]:
            raise Error(f"--label {some(floats)} holds no labels; name a column of text, categories or whole numbers")
        self._genes = None if trial.genes is None else read_gene_list(trial.genes)
        answers = [prepare(connection, self._trainers_query(split)) for split in trial.splits.values() or [None]]
        self.told = gathered(Finding.of(finding) for prepared in answers for finding in prepared.findings)
        self.allowed = list(answers[0].allowed)
        # To allow that one changes which cells are controls.
        self._despite = [*trial.allow, *(code for code in CODES if code != "unfiltered_controls")]
        self._despite += [finding.code for finding in self.told]
        labelled = [name for name, kind in kinds.items() if kind == "labels"]
        self._origins = [name for name in (*labelled, *whole) if is_origin(name)]
        self._coded = {name: self._as_labels(name) for name in trial.columns if name in whole}
        plain = self._stream(obs=[self._coded.get(name, name) for name in trial.columns or labelled])
        self._selected = plain.n_cells
        self._labels = {
            name: found for name, found in plain.categories.items() if trial.columns or 1 < len(found) <= _MOST_LABELS
        }
        self.order = self._settled(trial.order)

    def _as_labels(self, column: str) -> Labels:
        """Of a column of whole numbers, such as clusters."""
        return Labels(column, sorted(self._obs([column])[column].drop_null().unique().to_pylist()))

    def _trainers_query(self, split: Split | None) -> pb.Query:
        trial = self._trial
        query = _query.query(trial.dataset, self.matrix, replace(trial.cells, split=split), self._genes, trial.allow)
        _query.set_order(query, trial.order, trial.seed)
        query.obs.extend(trial.columns)
        query.zero_unknown_genes = True
        return query

    def numbers(self) -> dict[str, Any]:
        return {
            "dataset": self.about["name"],
            "order": repr(self.order),
            "cells": self.cells(),
            **self.batches(),
            **self.parts(),
            "gene_coverage": self.coverage() if self.matrix else {},
        }

    def cells(self) -> dict[str, int]:
        trial = self._trial
        size = getattr(self.order, "size", 1)
        steps = len(self._stream(order=self.order, world_size=trial.world_size, drop_last=trial.drop_last))
        length = len(self._stream(order=self.order, batch_size=size)) * size
        per_epoch = steps * trial.batch_size * trial.world_size if trial.drop_last else length
        return {
            "in_dataset": self.about["n_cells"],
            "selected": self._selected,
            "per_epoch": per_epoch,
            "dropped_by_selection": self.about["n_cells"] - self._selected,
            "dropped_by_drop_last": length - per_epoch,
            "steps_per_rank": steps,
        }

    def batches(self) -> dict[str, Any]:
        """How well they are mixed, and how much they are padded."""
        order = self.order
        size = self._trial.batch_size
        max_length = self._trial.max_length
        streamed = self._draw(order)
        shuffled = self._draw(Shuffle(1))
        draws = {"streamed": streamed}
        padding = {}
        if isinstance(order, Shuffle) and order.bucket_by:
            draws["without buckets"] = self._draw(Shuffle(order.block_size, order.window))
        if self.matrix and (len(draws) > 1 or max_length):
            lengths = self._obs([_DETECTED])
            padding = {name: _padding(lengths, drawn[_ROWS], size, max_length) for name, drawn in draws.items()}
        mixing = {name: _mixing(found, streamed[name], shuffled[name], size) for name, found in self._labels.items()}
        for name, entry in mixing.items():
            if len(draws) > 1:
                entry["entropy_without_buckets"] = float(entropies(draws["without buckets"][name], size).mean())
            if isinstance(order, Weighted):  # Its shares are not those of a true shuffle, so neither is its best.
                reshuffled = np.random.default_rng(0).permutation(streamed[name])
                entry["reshuffled_entropy"] = float(entropies(reshuffled, size).mean())
        return {"labels": mixing, "padding": padding}

    def parts(self) -> dict[str, Any]:
        """The size of each part of the split, and what the parts have in common."""
        splits = self._trial.splits
        columns = [*dict.fromkeys([*self._labels, *self._origins])]
        tables = {name: self._obs(columns or [_SOURCE], split) for name, split in splits.items()}
        held = {
            name: {column: set(table[column].unique().to_pylist()) - {None} for column in columns}
            for name, table in tables.items()
        }
        total = sum(map(len, tables.values()))
        asked = {name: split.parts[name] for name, split in splits.items() if isinstance(split.parts[name], float)}
        return {
            "splits": {name: len(table) for name, table in tables.items()},
            "split_shares": {name: {"asked": asked.get(name), "got": len(tables[name]) / total} for name in splits},
            "split_labels": {column: _spread([part[column] for part in held.values()]) for column in columns if splits},
            "absent_labels": {column: _absent(held, column) for column in self._labels if splits},
            "overlaps": [_overlap(pair, held) for pair in combinations(tables, 2)],
        }

    def coverage(self) -> dict[str, float]:
        """The share of the genes that each source has, for the sources with a selected cell in any part."""
        genes = self._genes
        stream = self._stream(layer=self.matrix, genes=genes, unknown_genes="zero", obs=[_SOURCE], order=Sequential())
        sources = stream.categories[_SOURCE]
        cells = self._trial.cells
        narrows = cells.sources or cells.where or cells.rows
        passing = set(self._obs([_SOURCE])[_SOURCE].unique().to_pylist() if narrows else sources)
        measured = stream.measured[[source in passing for source in sources]]
        if genes is not None and (absent := np.array(stream.genes)[~measured.any(0)].tolist()):
            click.echo(f"warning: no selected source has {some(absent)}", err=True)
        return dict(zip((source for source in sources if source in passing), measured.mean(1).tolist(), strict=True))

    def _stream(self, **options: Any) -> Any:
        trial = self._trial
        # A filter on totals or shares needs the matrix; nothing else here does.
        bucket_by = getattr(options.get("order"), "bucket_by", None)
        defaults: dict[str, Any] = {
            "batch_size": trial.batch_size,
            "rank": 0,
            "world_size": 1,
            "allow": self._despite,
            "seed": trial.seed,
            "layout": "scipy",
            **trial.cells.keywords(),
            "layer": self.matrix if needs_matrix(trial.cells.where) or needs_matrix(bucket_by) else None,
        }
        return cellfeed.RemoteDataset(self._client.connection, trial.dataset, **{**defaults, **options})

    def _obs(self, columns: list[str], split: Split | None = None) -> Any:
        cells = replace(self._trial.cells, split=split).keywords()
        return self._client.obs(self._trial.dataset, columns, **cells, layer=self.matrix, allow=self._despite)

    def _settled(self, order: Order) -> Order:
        """With the numbers that `auto` chooses."""
        if not (isinstance(order, Shuffle) and order.block_size == "auto"):
            return order
        chosen = self._stream(order=order, layer=self.matrix).state_dict()["order"]
        return replace(order, block_size=chosen["block_size"], window=chosen["window"])

    def _draw(self, order: Order) -> dict[str, Array]:
        """The codes of an epoch's first batches, which between them are every rank's."""
        most = self._trial.most
        batch_size = self._trial.batch_size
        size = max(1, min(most, _READ_CELLS) // batch_size) * batch_size
        obs = [self._coded.get(name, name) for name in self._labels]
        batches = list(islice(self._stream(obs=obs, order=order, batch_size=size), -(-most // size)))
        codes = {name: np.concatenate([batch["obs"][name] for batch in batches]) + 1 for name in self._labels}
        return {**codes, _ROWS: np.concatenate([batch["index"] for batch in batches])}


def entropies(codes: Array, batch_size: int) -> Array:
    """Each full batch's entropy in bits; or, if there is none, that of the one short batch."""
    size = min(batch_size, len(codes))
    batches = len(codes) // size
    pairs, counts = np.unique(
        np.arange(batches * size) // size * (codes.max() + 1) + codes[: batches * size], return_counts=True
    )
    return np.bincount(pairs // (codes.max() + 1), -counts / size * np.log2(counts / size), batches)


def _mixing(labels: list[Any], streamed: Array, shuffled: Array, batch_size: int) -> dict[str, Any]:
    bits = entropies(streamed, batch_size)
    ceiling = float(entropies(shuffled, batch_size).mean())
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


def _spread(parts: list[set[Any]]) -> dict[str, int]:
    """From each part's labels: how many there are in all, and how many are in more than one part."""
    homes = Counter(label for labels in parts for label in labels)
    return {"labels": len(homes), "shared": sum(count > 1 for count in homes.values())}


def _absent(held: Mapping[str, Any], column: str) -> dict[str, list[Any]]:
    """For each part, the labels that only other parts have."""
    labels = set().union(*(part[column] for part in held.values()))
    return {name: sorted(labels - part[column]) for name, part in held.items()}


def _overlap(pair: tuple[str, str], held: Mapping[str, Any]) -> dict[str, Any]:
    one, other = pair
    shared = {column: len(labels & held[other][column]) for column, labels in held[one].items()}
    return {"parts": pair, "labels": shared}


def is_origin(column: str) -> bool:
    """Whether it says whom or what sample a cell came from. Such a label belongs on one side of a split."""
    return bool(_ORIGIN.search(column))


def is_cell_type(column: str) -> bool:
    """Such a label belongs on both sides."""
    return bool(_CELL_TYPE.search(column))
