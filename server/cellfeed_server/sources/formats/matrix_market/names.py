"""Which tables belong to a matrix. The three names are alike, but for a word that says what each file holds."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

MARKET_SUFFIXES = (".mtx", ".mtx.gz")
_MATRIX_FILE = re.compile(r"(.*)\.mtx(\.gz)?$", re.IGNORECASE)
_TABLE_FILE = re.compile(r"(.*?)\.(tsv|txt|csv|bed)(\.gz)?$", re.IGNORECASE)
_GENOME_FOLDER = re.compile(r"_gene_bc_matrices(_mex)?/(?P<genome>[^/]+)/[^/]+$")
_SEPARATORS = re.compile(r"[._\- ]+")
# What may stand in a matrix's name where its tables have their own word. The first finds the name with none.
_MATRIX_WORDS = ("$", "matrix", r"((raw|umi|gene)[._-]?)?(counts?|umis?|expression|sparse)([._-]?matrix)?")


class TableKind(NamedTuple):
    what: str
    words: tuple[str, ...]  # The usual one first.


BARCODES = TableKind("barcodes", ("barcodes", "barcode", "cells", "cell_metadata"))
FEATURES = TableKind("features", ("features", "genes", "feature", "gene", "peaks", "motifs", "all_genes"))


def is_matrix_market(path: str) -> bool:
    return path.lower().endswith(MARKET_SUFFIXES)


def genome_folder(path: str) -> re.Match[str] | None:
    """Before version 3, Cell Ranger wrote a folder for each genome."""
    return _GENOME_FOLDER.search(path)


def table_among(names: tuple[str, ...], matrix: str, kind: TableKind) -> str | None:
    """The matrix's own table among a folder's names; else one with no prefix; else the one that no matrix owns."""
    tables, ownerless = _tables_by_sample(names, kind)
    for sample in (*_samples_of(matrix), ""):
        if sample in tables:
            return tables[sample]
    return ownerless[0] if len(ownerless) == 1 and kind is FEATURES else None


def usual_names(matrix: str, kind: TableKind) -> list[str]:
    """What the table may be called, where a folder cannot be listed."""
    stem = _stem(_MATRIX_FILE, matrix)
    before, word, after = stem.rpartition("matrix")
    places = [(before, after)] if word else [(f"{stem}_", ""), (f"{stem}.", ""), ("", "")]
    endings = (".tsv.gz", ".tsv") if matrix.endswith(".gz") else (".tsv", ".tsv.gz")
    words = kind.words[: 2 if kind is FEATURES else 1]
    return [f"{start}{word}{end}{ending}" for start, end in places for ending in endings for word in words]


@lru_cache(maxsize=4)  # Each of a folder's many matrices asks.
def _tables_by_sample(names: tuple[str, ...], kind: TableKind) -> tuple[dict[str, str], list[str]]:
    """The best table of each sample, and those whose sample has no matrix."""
    found = defaultdict(list)
    for name in names:
        stem = "" if name.startswith(".") else _stem(_TABLE_FILE, name)
        for rank, word in enumerate(kind.words):
            if (sample := _without(word, stem)) is not None:
                found[sample].append((rank, ".tsv" not in name, name))
    tables = {sample: min(ranked)[-1] for sample, ranked in found.items()}
    owned = {tables.get(sample) for name in names if is_matrix_market(name) for sample in _samples_of(name)}
    return tables, sorted(name for name in set(tables.values()) - owned if re.search(r"(features|genes)\.", name))


def _samples_of(matrix: str) -> list[str]:
    samples = (_without(word, _stem(_MATRIX_FILE, matrix)) for word in _MATRIX_WORDS)
    return [sample for sample in samples if sample is not None]


def _stem(pattern: re.Pattern[str], name: str) -> str:
    return match[1] if (match := pattern.match(name)) else ""


def _without(word: str, stem: str) -> str | None:
    """What is left of a name without the last of a word, whatever its separators. None if it lacks the word."""
    matches = list(re.finditer(word, stem, re.IGNORECASE))
    if not matches:
        return None
    return _SEPARATORS.sub("_", f"{stem[: matches[-1].start()]}_{stem[matches[-1].end() :]}").strip("_")
