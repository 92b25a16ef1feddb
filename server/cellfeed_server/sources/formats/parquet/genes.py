"""The table that says which gene each token is. An atlas's files share one, and it is read once."""

import os
import posixpath
import threading
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from cellfeed_proto.errors import DataError, nearest, short
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceSpec, is_url, named_beside, split_root
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import MemoryTable
from cellfeed_server.sources.formats.parquet.file import CellColumns, RowGroups, is_text, plain_type
from cellfeed_server.sources.storage.faults import Forbidden
from cellfeed_server.sources.storage.opening import FileOpener, Opened, open_file
from cellfeed_server.sources.storage.ranged import RangedFile

_TABLE = "gene_metadata.parquet"
_TOKEN_COLUMNS = ("token_id", "gene_token_id")
_NAME_COLUMNS = ("gene_symbol", "gene_name", "ensembl_id")
_MOST_GENES = 10_000_000
_MOST_LISTED_TOKEN = 1 << 22  # Up to here, a token's column is found in an array; above, by hashing.
_KEPT_TABLES = 16
_READING = threading.Lock()  # Files that are opened together wait for the first to read their table.


class GeneTable(MemoryTable):
    """Genes are in the order of their tokens, whatever that of the table's rows."""

    def __init__(self, name: str, table: pa.Table, token_column: str, marker: int | None) -> None:
        tokens = table[token_column].combine_chunks()
        _check_tokens(tokens, token_column)
        if pa.types.is_integer(tokens.type):
            tokens = tokens.cast(pa.int64())
        order = pc.sort_indices(tokens)
        if marker is not None and pa.types.is_integer(tokens.type):
            order = order.filter(pc.not_equal(tokens.take(order), marker))
        columns = {column: table[column].combine_chunks().take(order) for column in table.column_names}
        self.name = name
        self._tokens = tokens.take(order)
        super().__init__(len(order), _names(columns, token_column), columns)
        self.digest = digest(repr(self._tokens.to_pylist()))
        self._lookup = _lookup(self._tokens)

    def check_kind(self, tokens: pa.DataType) -> None:
        if pa.types.is_integer(tokens) != pa.types.is_integer(self._tokens.type):
            raise DataError(f"its tokens are {tokens}, and those of {self.name} {self._tokens.type}; set token_column")

    def keys(self, tokens: pa.Array) -> tuple[Array, Array]:
        """A whole number for each token; and for each number, its gene or -1. The last is -1."""
        if self._lookup is not None:
            return tokens.to_numpy(), self._lookup
        genes = pc.index_in(tokens.cast(self._tokens.type), value_set=self._tokens)
        return genes.fill_null(-1).to_numpy(), np.append(np.arange(self.length), -1).astype(np.int32)


def _check_tokens(tokens: pa.Array, column: str) -> None:
    if not (pa.types.is_integer(tokens.type) or is_text(tokens.type)):
        raise DataError(f"its {column!r} holds {tokens.type}, not whole numbers or text; set token_column")
    if tokens.null_count:
        raise DataError(f"{tokens.null_count:,} of its genes have no {column!r}; give each a token")
    counts = tokens.value_counts()
    if len(counts) < len(tokens):
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise DataError(f"its {column!r} has the token {short(repeated)} more than once; give each gene its own")


def _names(columns: dict[str, pa.Array], token_column: str) -> pa.Array:
    """A gene with no symbol is named by its id, or else by its token."""
    texts = [name for name, values in columns.items() if is_text(values.type)]
    chosen = [name for name in _NAME_COLUMNS if name in texts] or texts[:1]
    return pc.coalesce(*(columns[name].cast(pa.large_string()) for name in [*chosen, token_column]))


def _lookup(tokens: pa.Array) -> Array | None:
    if not pa.types.is_integer(tokens.type):
        return None
    numbers = tokens.to_numpy()
    if numbers.min(initial=0) < 0 or numbers.max(initial=0) > _MOST_LISTED_TOKEN:
        return None
    lookup = np.full(numbers.max(initial=0) + 2, -1, np.int32)
    lookup[numbers] = np.arange(len(numbers))
    return lookup


def gene_table(spec: SourceSpec, columns: CellColumns) -> tuple[GeneTable, RangedFile]:
    """The table of a file of cells, and the table's own file."""
    file = find_gene_table(spec, open_file)
    with naming(f"its gene table {file.path}"), _READING:
        return _read(file, spec.token_column, columns), file


def find_gene_table(spec: SourceSpec, opener: FileOpener[Opened]) -> Opened:
    return _beside(spec, opener) if spec.gene_table is None else _named(spec, spec.gene_table, opener)


def _named(spec: SourceSpec, path: str, opener: FileOpener[Opened]) -> Opened:
    own = named_beside(spec, path)
    with suppress(FileNotFoundError):
        return opener(own.path, own)
    raise DataError(f"its gene table {own.path} does not exist; check gene_table")


def _beside(spec: SourceSpec, opener: FileOpener[Opened]) -> Opened:
    """Links are not followed: in Hugging Face's cache, each file is a link to a nameless blob."""
    folder = posixpath.dirname(spec.path if is_url(spec.path) else os.path.abspath(spec.path))
    places = [f"{folder}/metadata/{_TABLE}", f"{folder}/{_TABLE}"]
    if not is_url(folder) or split_root(folder)[1]:
        parent = posixpath.dirname(folder)
        # An atlas's own layout comes first, unless the folder may be an atlas itself.
        places.insert(0 if folder.endswith("/data") else len(places), f"{parent}/metadata/{_TABLE}")
    for path in places:
        with suppress(FileNotFoundError, NotADirectoryError, Forbidden):  # So says a bucket that cannot be listed.
            return opener(path, spec)
    raise DataError(f"its gene table is missing: there is no {places[0]}; fetch that, or name one with gene_table")


@cached(LRUCache(_KEPT_TABLES), lambda file, *rest: (file.path, _stamp(file), *rest))
def _read(file: RangedFile, token_column: str | None, columns: CellColumns) -> GeneTable:
    groups = RowGroups(file)
    if not 0 < groups.n_rows <= _MOST_GENES:
        raise DataError(f"it has {groups.n_rows:,} rows, and needs one for each gene; check gene_table")
    plain = {field.name: plain_type(field.type) for field in groups.schema() if not pa.types.is_nested(field.type)}
    if token_column is None:
        token_column = next((name for name in (columns.genes, *_TOKEN_COLUMNS) if name in plain), _TOKEN_COLUMNS[0])
    if token_column not in plain:
        raise DataError(
            f"it has no column {token_column!r} of tokens; set token_column: {nearest(token_column, plain)}"
        )
    batches = groups.batches(list(plain), np.flatnonzero(np.diff(groups.starts)), groups.n_rows)
    table = pa.Table.from_batches(list(batches)).select(list(plain)).cast(pa.schema(plain))
    return GeneTable(posixpath.basename(file.path), table, token_column, columns.marker)


def _stamp(file: RangedFile) -> str:
    return file.version if file.files is None else file.files.status.stamp
