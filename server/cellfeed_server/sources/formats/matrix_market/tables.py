"""The tables of barcodes and features: a line for each, with fields parted by tabs."""

import posixpath
import re
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_server.naming import naming
from cellfeed_server.sources.base import MemoryTable, SourceTable, Values
from cellfeed_server.sources.formats.anndata.tree import text
from cellfeed_server.sources.formats.matrix_market.names import genome_folder
from cellfeed_server.sources.formats.matrix_market.text import unzipped
from cellfeed_server.sources.storage.ranged import RangedFile

# The first field of a header, as R and pandas write one by default, or as people name such columns.
_HEADING = re.compile(r"#?(|x|0|v1|index|id|name|bc_wells|(cell_?)?barcodes?|(cell|gene|feature)s?.?(ids?|names?)?)")
_FEATURE_COLUMNS = ("gene_ids", "name", "feature_types", "chromosome", "start", "end")
_MOST_GENOMES = 8


def read_lines(file: RangedFile) -> pa.Array:
    with naming(posixpath.basename(file.path)), unzipped(file) as stream:
        content = text(stream.read()).removeprefix("\ufeff").rstrip("\r\n")
    return pc.split_pattern(pa.array([content] if content else [], pa.large_string()), "\n").flatten()


def has_heading(file: RangedFile, lines: pa.Array) -> bool:
    return bool(len(lines) and _HEADING.fullmatch(_fields(file, lines[:1], 1)[0][0].as_py().lower()))


def _fields(file: RangedFile, lines: pa.Array, most: int) -> list[pa.Array]:
    """The first columns, without quotes. A field that a line lacks is missing."""
    split = pc.split_pattern(lines, "," if ".csv" in posixpath.basename(file.path) else "\t", max_splits=most)
    width = min(pc.max(pc.list_value_length(split)).as_py() or 1, most)
    padded = pc.list_slice(split, 0, width, return_fixed_size_list=True)
    return [pc.utf8_trim(pc.list_element(padded, number), '"\r') for number in range(width)]


def _has_row_numbers(file: RangedFile, lines: pa.Array) -> bool:
    """Whether a table with a heading is one column of names, which R or pandas numbered as they do by default."""
    heading, first_rows = _fields(file, lines[:1], 3), _fields(file, lines[1:3], 3)
    if len(first_rows) != 2 or not _HEADING.fullmatch(heading[-1][0].as_py().lower()):
        return False
    return first_rows[0].to_pylist() in (["0", "1"], ["1", "2"])


class BarcodeTable(SourceTable):
    """The names stay in memory, since a gzipped file cannot be read in part. `skipped` lines come before them."""

    def __init__(self, file: RangedFile, lines: pa.Array, skipped: int) -> None:
        self._file, self._skipped, self.length, self.columns = file, skipped, len(lines) - skipped, []
        self._names: pa.Array | None = self._parse(lines)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_names": None}

    def _parse(self, lines: pa.Array) -> pa.Array:
        column = int(self._skipped and _has_row_numbers(self._file, lines))
        return _fields(self._file, lines[self._skipped :], column + 1)[column]

    def read(self, column: str | None, start: int, stop: int) -> Values:
        if self._names is None:
            self._names = self._parse(read_lines(self._file))
        return Values(self._names[start:stop])


class FeatureTable(SourceTable):
    """It is read again when needed: a thousand samples would otherwise each keep a copy of the same genes."""

    def __init__(self, file: RangedFile, skipped: int) -> None:
        self._file, self._skipped = file, skipped
        table = _features(file, skipped)
        self.length, self.columns = table.length, table.columns

    def read(self, column: str | None, start: int, stop: int) -> Values:
        return _features(self._file, self._skipped).read(column, start, stop)


feature_lines = lru_cache(maxsize=2)(read_lines)


@lru_cache(maxsize=4)
def _features(file: RangedFile, skipped: int) -> MemoryTable:
    """With the columns that Cell Ranger's HDF5 files are given."""
    lines = feature_lines(file)[skipped:]
    fields = _fields(file, lines, len(_FEATURE_COLUMNS))
    if ".bed" in posixpath.basename(file.path) and len(fields) >= 3:
        colon, dash = (pa.scalar(mark, pa.large_string()) for mark in ":-")
        fields = [pc.binary_join_element_wise(pc.binary_join_element_wise(*fields[:2], colon), fields[2], dash)]
    columns = dict(zip(_FEATURE_COLUMNS, fields, strict=False))
    names = pc.coalesce(columns.pop("name", fields[0]), fields[0])
    if match := genome_folder(file.path):
        columns["genome"] = pa.repeat(pa.scalar(match["genome"], pa.large_string()), len(names))
    elif len(fields) > 1 and (genomes := _genomes(fields[0], names, columns.get("feature_types"))) is not None:
        columns["genome"] = genomes
    return MemoryTable(len(names), names, columns)


def _genomes(ids: pa.Array, names: pa.Array, types: pa.Array | None) -> pa.Array | None:
    """With several genomes, Cell Ranger puts each gene's before both its id and its name, as in mm10___Xkr4."""
    prefixes = pc.struct_field(pc.extract_regex(ids, r"^(?P<genome>.+?)_+ENS[A-Z]*\d"), "genome")
    prefixes = pc.coalesce(prefixes, pc.struct_field(pc.extract_regex(ids, r"^(?P<genome>[^_]+)_"), "genome"))
    is_gene = pa.repeat(True, len(ids)) if types is None else pc.equal(types, "Gene Expression").fill_null(False)
    genomes = prefixes.filter(is_gene).unique().to_pylist()
    if None in genomes or not 1 < len(genomes) <= _MOST_GENOMES:
        return None
    for genome in genomes:
        own = names.filter(pc.and_(is_gene, pc.equal(prefixes, genome)))
        if not pc.all(pc.starts_with(own, f"{genome}_")).as_py():
            return None
    return pc.if_else(is_gene, prefixes, pa.scalar("", prefixes.type))
