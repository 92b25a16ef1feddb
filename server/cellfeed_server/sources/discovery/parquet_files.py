"""Recognises Parquet files. Their reader is imported only when there is one."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress

import pyarrow as pa

from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.urls import is_url
from cellfeed_server.sources.base import Source
from cellfeed_server.sources.discovery.unrecognised import Unserved
from cellfeed_server.sources.formats.hdf5.file import is_hdf5
from cellfeed_server.sources.storage.opening import open_file

PARQUET_SUFFIXES = (".parquet",)
NOT_CELLS = "Parquet with no known lists of genes and values, which gene_column and value_column can name"
_FOOTERS_AT_ONCE = 16


def is_parquet(path: str) -> bool:
    """One that is named so counts even if it is damaged, so that the damage is reported."""
    named = path.lower().endswith(PARQUET_SUFFIXES)
    if is_url(path) or not os.path.isfile(path):
        return named and is_url(path)
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1" or (named and not is_hdf5(path))


def parquet_without_cells(found: list[str], spec: SourceSpec) -> tuple[set[str], list[Unserved]]:
    """The Parquet files that are no sources; and those of them that seem to hold cells under other headings."""
    paths = [path for path in found if path.lower().endswith(PARQUET_SUFFIXES)]
    if not paths:
        return set(), []
    from cellfeed_server.sources.formats.parquet.source import cell_files

    tables = set(paths).difference(cell_files(paths, spec))
    cause = "its lists of genes and values have unknown names"
    remedy = "name them with the options gene_column and value_column"
    doubtful = sorted(path for path in tables if "/metadata/" not in path)
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        verdicts = list(pool.map(partial(_has_paired_lists, spec), doubtful))
    return tables, [Unserved(path, cause, remedy) for path in compress(doubtful, verdicts)]


def _has_paired_lists(spec: SourceSpec, path: str) -> bool:
    """A list of tokens and one of numbers, with as many entries in all. A table of embeddings has no tokens."""
    from cellfeed_server.sources.formats.parquet.file import RowGroups
    from cellfeed_server.sources.formats.parquet.layouts import is_list, is_text, plain_type

    file = RowGroups(open_file(path, spec))
    tokens, values = dict[str, int](), dict[str, int]()
    for field in (field for field in file.schema() if is_list(field.type)):
        kind = plain_type(field.type.value_type)
        if pa.types.is_integer(kind) or is_text(kind):
            tokens[field.name] = sum(chunk.num_values for chunk in file.chunks(field.name))
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            values[field.name] = sum(chunk.num_values for chunk in file.chunks(field.name))
    return any(one != other and tokens[one] == values[other] for one in tokens for other in values)


def parquet_source(spec: SourceSpec) -> Source:
    from cellfeed_server.sources.formats.parquet.source import open_parquet

    return open_parquet(open_file(spec.path, spec), spec)
