"""Which columns of a Parquet file hold what: as an atlas publishes them, or as the options say."""

from typing import NamedTuple

import pyarrow as pa

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_server.config.options import SourceOptions


class CellColumns(NamedTuple):
    genes: str
    values: str
    names: str | None = None
    marker: int | None = None  # A token that may begin a cell, and is no gene.
    marker_value: int | None = None  # The value that goes with it, where that is known.


_TAHOE = CellColumns("genes", "expressions", "BARCODE_SUB_LIB_ID", marker=1, marker_value=-2)
_X_ATLAS = CellColumns("gene_token_id", "gene_expression", "cell_barcode")
_PUBLISHED = (_TAHOE, _X_ATLAS)
_PANDAS_INDEX = "__index_level_0__"


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Each row group has a dictionary of its own, so those are decoded."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if is_text(kind) else kind


def _lists(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_list(field.type)]


def find_lists(schema: pa.Schema, options: SourceOptions) -> CellColumns | None:
    """None if the table is no matrix of cells."""
    lists = _lists(schema)
    candidates = [known for known in _PUBLISHED if options.gene_column in (None, known.genes)]
    for known in candidates or [CellColumns(options.gene_column or "", "")]:
        values = options.value_column or known.values
        if known.genes in lists and values in lists:
            # Other values beside an atlas's tokens still have its marker, but perhaps not with the same value.
            return known if values == known.values else known._replace(values=values, marker_value=None)
    return None


def cell_columns(schema: pa.Schema, options: SourceOptions) -> CellColumns:
    if len(set(schema.names)) < len(schema.names):
        raise DataError("two of its columns have the same name; write it again with one of each")
    if (found := find_lists(schema, options)) is None:
        raise DataError(_why_no_lists(schema, options))
    _check_entries(schema, found)
    if options.name_column is not None and options.name_column not in schema.names:
        name = options.name_column
        raise DataError(f"it has no column {name!r} for name_column; {nearest(name, schema.names)}")
    names = next((name for name in (options.name_column, found.names, _PANDAS_INDEX) if name in schema.names), None)
    if names is not None and pa.types.is_nested(schema.field(names).type):
        raise DataError(f"its column {names!r} does not hold one name for each cell; choose another as name_column")
    if options.marker_token not in (None, found.marker):
        marker = options.marker_token if isinstance(options.marker_token, int) else None
        found = found._replace(marker=marker, marker_value=None)
    return found._replace(names=names)


def _why_no_lists(schema: pa.Schema, options: SourceOptions) -> str:
    lists = _lists(schema)
    if not lists:
        return "it is a Parquet table with no lists of genes and values, so no matrix of cells; check the path"
    for option, name in (("gene_column", options.gene_column), ("value_column", options.value_column)):
        if name is not None and name not in lists:
            return f"it has no column of lists {name!r} for {option}; {nearest(name, lists)}"
    expected = " or ".join(f"{known.genes!r} and {known.values!r}" for known in _PUBLISHED)
    return f"its lists are {some(lists)}, not {expected}; name them with the options gene_column and value_column"


def _check_entries(schema: pa.Schema, found: CellColumns) -> None:
    if found.genes == found.values:
        raise DataError(f"gene_column and value_column are both {found.genes!r}; name two columns")
    tokens, values = (schema.field(name).type.value_type for name in (found.genes, found.values))
    if not (pa.types.is_integer(tokens) or is_text(plain_type(tokens))):
        raise DataError(f"its {found.genes!r} lists {tokens}, not whole numbers or text; check gene_column")
    if not (pa.types.is_integer(values) or pa.types.is_floating(values) or pa.types.is_boolean(values)):
        raise DataError(f"its {found.values!r} lists {values}, not numbers; check value_column")
