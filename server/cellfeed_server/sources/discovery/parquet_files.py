"""Recognises Parquet files. Their reader is imported only when there is one."""

import os

from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.urls import is_url
from cellfeed_server.sources.base import Source
from cellfeed_server.sources.hdf5.file import is_hdf5
from cellfeed_server.sources.storage.opening import open_file

PARQUET_SUFFIXES = (".parquet",)
NOT_CELLS = "Parquet with no known lists of genes and values, which gene_column and value_column can name"


def is_parquet(path: str) -> bool:
    """One that is named so counts even if it is damaged, so that the damage is reported."""
    named = path.lower().endswith(PARQUET_SUFFIXES)
    if is_url(path) or not os.path.isfile(path):
        return named and is_url(path)
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1" or (named and not is_hdf5(path))


def parquet_sources(paths: list[str], spec: SourceSpec) -> list[str]:
    from cellfeed_server.sources.parquet.source import cell_files

    return cell_files(paths, spec)


def parquet_source(spec: SourceSpec) -> Source:
    from cellfeed_server.sources.parquet.source import open_parquet

    return open_parquet(open_file(spec.path, spec), spec)
