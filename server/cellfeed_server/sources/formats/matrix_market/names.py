"""Which files belong to a matrix, by their names. Those are alike, but for a word that says what each file holds."""

import re
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from cellfeed_server.sources.count_words import NEVER_X, OF_LAYERS, words_of

MARKET_SUFFIXES = (".mtx", ".mtx.gz")
_MATRIX_FILE = re.compile(r"(.*)\.mtx(\.gz)?$", re.IGNORECASE)
_TABLE_FILE = re.compile(r"(.*?)(\.(tsv|txt|csv|bed)|(?<=\.mtx_(rows|cols)))(\.gz)?$", re.IGNORECASE)
_GENOME_FOLDER = re.compile(r"_gene_bc_matrices(_mex)?/(?P<genome>[^/]+)/[^/]+$")
_SEPARATORS = re.compile(r"[._\- ]+")
# What may stand in a matrix's name where its tables have their own word. The first finds the name with none.
_MATRIX_WORDS = ("$", "matrix", r"((raw|umi|gene)[._-]?)?(counts?|umis?|expression|sparse)([._-]?matrix)?")
_AXIS_WORD = re.compile(r"(row|col|column)s?(.?names)?|obs(.?names)?|var(.?names)?", re.IGNORECASE)


class TableKind(NamedTuple):
    what: str
    option: str
    words: tuple[str, ...]  # The usual one first.


BARCODES = TableKind("barcodes", "cell_table", ("barcodes", "barcode", "cells", "cell_metadata"))
FEATURES = TableKind("features", "gene_table", ("features", "genes", "feature", "gene", "peaks", "motifs", "all_genes"))


def is_matrix_market(path: str) -> bool:
    return path.lower().endswith(MARKET_SUFFIXES)


def genome_folder(path: str) -> re.Match[str] | None:
    """Before version 3, Cell Ranger wrote a folder for each genome."""
    return _GENOME_FOLDER.search(path)


def table_among(names: tuple[str, ...], matrix: str, kind: TableKind) -> str | None:
    """The matrix's own table among a folder's names; else one with no prefix; else the one that no matrix owns."""
    tables, ownerless = _tables_by_sample(names, kind)
    for sample in _samples_of(matrix):
        if sample in tables:
            return tables[sample]
    if _unworded_tables(names)[tuple(words_of(_stem(_MATRIX_FILE, matrix)))] > 1:
        return None  # It has two of its own, under other words.
    if "" in tables:
        return tables[""]
    return ownerless[0] if len(ownerless) == 1 and kind is FEATURES else None


@lru_cache(maxsize=2)
def _unworded_tables(names: tuple[str, ...]) -> Counter[tuple[str, ...]]:
    """How many tables with no word for cells or genes begin with each run of words."""
    known = {name for kind in (BARCODES, FEATURES) for name in _tables_by_sample(names, kind)[0].values()}
    stems = (words_of(_stem(_TABLE_FILE, name)) for name in names if name not in known)
    return Counter(tuple(words[:count]) for words in stems for count in range(1, len(words)))


def tables_of_stem(names: tuple[str, ...], matrix: str) -> list[str]:
    """The tables that begin as the matrix does, or are named only for an axis. Their lengths must decide."""
    samples = [words for sample in _samples_of(matrix) if (words := words_of(sample))]
    stems = {name: stem for name in names if (stem := _stem(_TABLE_FILE, name))}
    matrices = [words_of(_stem(_MATRIX_FILE, name)) for name in names if name != matrix]
    for sample in sorted(samples, key=len, reverse=True):
        longer = [other for other in matrices if len(other) > len(sample) and other[: len(sample)] == sample]
        own = {name: words for name, stem in stems.items() if (words := words_of(stem))[: len(sample)] == sample}
        if found := [name for name, words in own.items() if all(words[: len(other)] != other for other in longer)]:
            return found
    return [name for name, stem in stems.items() if _AXIS_WORD.fullmatch(stem)]


def gene_names_among(names: tuple[str, ...], genes: str) -> str | None:
    """kb writes NAME.genes.names.txt beside the ids in NAME.genes.txt."""
    stem = _stem(_TABLE_FILE, genes)
    name = f"{stem}.names{genes.removeprefix(stem)}"
    return name if name in names else None


class Family(NamedTuple):
    """Matrices that share their tables."""

    main: str | None  # None if the names do not tell which is the usual count.
    layers: tuple[tuple[str, str], ...]  # What tells each from the others, and its file.


@lru_cache(maxsize=4)
def families(names: tuple[str, ...]) -> dict[str, Family]:
    """By each member. Those that differ in a number are samples, whose barcodes are a kit's or a plate's."""
    listed = set(names)
    groups = defaultdict(list)
    for name in sorted(filter(is_matrix_market, names)):
        is_copy = name.endswith(".gz") and name.removesuffix(".gz") in listed
        if not (name.startswith(".") or is_copy) and (cells := table_among(names, name, BARCODES)) is not None:
            numbers = [word for word in OF_LAYERS.others(_stem(_MATRIX_FILE, name)) if re.search(r"\d", word)]
            groups[cells, table_among(names, name, FEATURES), *numbers].append(name)
    found = (_family(group) for group in groups.values() if len(group) > 1)
    return {name: family for family in found for _, name in family.layers}


def _family(matrices: list[str]) -> Family:
    words = [_SEPARATORS.split(_stem(_MATRIX_FILE, name)) for name in matrices]
    shared = _shared_words(words)
    words = [own[shared:] for own in words]
    ending = _shared_words([own[::-1] for own in words])
    layers = ["_".join(own[: len(own) - ending]) for own in words]
    (best, main), (second, _), *_ = sorted(zip(map(OF_LAYERS.ranks, layers), matrices, strict=True))
    is_plain = best < second and max(best, default=0) < NEVER_X and not any(map(OF_LAYERS.others, layers))
    return Family(main if is_plain else None, tuple(zip(layers, matrices, strict=True)))


def _shared_words(names: list[list[str]]) -> int:
    """How many all begin with."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))))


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
    """Where several matrices share tables, a last word for the count tells them apart."""
    stem = _stem(_MATRIX_FILE, matrix)
    *rest, last = _SEPARATORS.split(stem)
    samples = [_without(word, stem) for word in _MATRIX_WORDS]
    samples += ["_".join(rest)] if rest and not OF_LAYERS.others(last) else []
    return [sample for sample in samples if sample is not None]


def _stem(pattern: re.Pattern[str], name: str) -> str:
    return match[1] if (match := pattern.match(name)) else ""


def _without(word: str, stem: str) -> str | None:
    """What is left of a name without the last of a word, whatever its separators. None if it lacks the word."""
    matches = list(re.finditer(word, stem, re.IGNORECASE))
    if not matches:
        return None
    return _SEPARATORS.sub("_", f"{stem[: matches[-1].start()]}_{stem[matches[-1].end() :]}").strip("_")
