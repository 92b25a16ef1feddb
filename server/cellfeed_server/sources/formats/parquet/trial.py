"""A first look at a Parquet footer, in a helper process. It shows only whether the library survives it."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq


def look_at_footer(tail: bytes) -> None:
    """The server meets any ordinary error again, and explains it."""
    with suppress(Exception):
        footer = pq.read_metadata(pa.BufferReader(tail))
        footer.schema.to_arrow_schema()
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for chunk in map(group.column, range(footer.num_columns)):
                _ = chunk.compression, chunk.statistics
