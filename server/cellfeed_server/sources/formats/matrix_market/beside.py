"""Finds the files that go with a matrix: by the options, else by their names, else by their stems and lengths."""

import os
import posixpath
from contextlib import suppress
from itertools import product
from typing import Generic, NamedTuple

from cellfeed_proto.errors import DataError, some
from cellfeed_server.config.options import SourceSpec, is_listable, is_url, named_beside
from cellfeed_server.naming import naming
from cellfeed_server.sources.formats.matrix_market.matrix import read_header
from cellfeed_server.sources.formats.matrix_market.names import (
    BARCODES,
    FEATURES,
    TableKind,
    families,
    gene_names_among,
    table_among,
    tables_of_stem,
    usual_names,
)
from cellfeed_server.sources.formats.matrix_market.tables import AxisTable, cell_axis, read_axis
from cellfeed_server.sources.storage.faults import Forbidden
from cellfeed_server.sources.storage.opening import FileOpener, Opened, open_file, open_folder

_LINE_BYTES = 2048  # A file with longer lines, or a larger one, is no table of names.
_LARGEST_TABLE = 256 << 20


class Beside(NamedTuple, Generic[Opened]):
    cells: Opened
    genes: Opened
    gene_names: Opened | None  # Where `genes` has only ids.
    layers: dict[str, Opened | None]  # None for the matrix itself.

    @property
    def every(self) -> list[Opened]:
        return [file for file in (self.cells, self.genes, self.gene_names, *self.layers.values()) if file is not None]


def files_beside(path: str, spec: SourceSpec, opener: FileOpener[Opened]) -> Beside[Opened]:
    folder, matrix = posixpath.split(path)
    given = _given_tables(spec)
    names = names_beside(path, spec)
    found = {} if names is None else _tables_among(names, path, spec, given)

    def sibling(name: str) -> Opened:
        with naming(name):
            return opener(f"{folder}/{name}", spec)

    def table(kind: TableKind) -> Opened:
        if kind in given:
            with suppress(FileNotFoundError):
                return opener(given[kind].path, given[kind])
            raise DataError(f"its table {given[kind].path} does not exist; check {kind.option}")
        if kind in found:
            return sibling(found[kind])
        usual = usual_names(matrix, kind)
        for name in usual if names is None else ():
            with suppress(
                DataError, FileNotFoundError
            ):  # A server that cannot be listed may answer 403 for what it lacks.
                return opener(f"{folder}/{name}", spec)
        raise DataError(
            f"its table of {kind.what} is missing; put {usual[0]} beside it, or name one with {kind.option}"
        )

    cells, genes = table(BARCODES), table(FEATURES)
    gene_names = gene_names_among(names or (), found.get(FEATURES, ""))
    family = families(names or ()).get(matrix)
    layers = family.layers if family is not None and family.main is not None else ()
    return Beside(
        cells,
        genes,
        None if gene_names is None else sibling(gene_names),
        {layer: None if name == matrix else sibling(name) for layer, name in layers if layer},
    )


def _given_tables(spec: SourceSpec) -> dict[TableKind, SourceSpec]:
    """A gene table in Parquet is meant for the dataset's Parquet sources."""
    paths = {BARCODES: spec.cell_table, FEATURES: spec.gene_table}
    given = {kind: named_beside(spec, path) for kind, path in paths.items() if path is not None}
    return {kind: own for kind, own in given.items() if not own.path.lower().endswith(".parquet")}


def names_beside(path: str, spec: SourceSpec) -> tuple[str, ...] | None:
    """None if the folder cannot be listed."""
    if not is_url(path):
        return tuple(os.listdir(os.path.dirname(path) or "."))
    if is_listable(path):
        with suppress(Forbidden):
            return tuple(open_folder(posixpath.dirname(path), spec).children())
    return None


def _tables_among(
    names: tuple[str, ...], path: str, spec: SourceSpec, given: dict[TableKind, SourceSpec]
) -> dict[TableKind, str]:
    """Those that are not given, as far as they can be found."""
    folder, matrix = posixpath.split(path)
    wanted = [kind for kind in (BARCODES, FEATURES) if kind not in given]
    found = {kind: name for kind in wanted if (name := table_among(names, matrix, kind)) is not None}
    others = [] if len(found) == len(wanted) else sorted(set(tables_of_stem(names, matrix)) - set(found.values()))
    if not others:
        return found
    shape = read_header(open_file(path, spec)).shape
    tables: dict[str, AxisTable] = {}
    for name in others:
        with suppress(DataError):
            most = min(_LINE_BYTES * (max(shape) + 1), _LARGEST_TABLE)
            tables[name] = read_axis(open_file(f"{folder}/{name}", spec), most)

    def choices(kind: TableKind) -> dict[str, AxisTable]:
        if kind in given:
            return {"": read_axis(open_file(given[kind].path, given[kind]))}
        if kind in found:
            return {found[kind]: read_axis(open_file(f"{folder}/{found[kind]}", spec))}
        return {name: table for name, table in tables.items() if table.seeming_kind() in (kind, None)}

    pairs = [
        {BARCODES: one, FEATURES: other}
        for (one, cells), (other, genes) in product(choices(BARCODES).items(), choices(FEATURES).items())
        if one != other and cell_axis(shape, cells, genes) is not None
    ]
    if len(pairs) > 1:
        fitting = sorted({name for pair in pairs for name in pair.values()} & tables.keys())
        raise DataError(f"its tables may be any of {some(fitting)}; name them with cell_table and gene_table")
    return {kind: pairs[0][kind] for kind in wanted} if pairs else found
