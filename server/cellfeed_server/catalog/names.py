"""Tables of old and new names, which gene maps and label tables both are."""

from typing import NamedTuple

import pyarrow as pa

from cellfeed_proto.errors import DataError, some
from cellfeed_server.config.sheets import ROW_NUMBER_HEADERS, plain_header, read_table

_REMEDY = "put a header on the first line, and call two of the columns old and new"


class Lookup(NamedTuple):
    old: pa.Array
    new: pa.Array
    # The first column's heading, unless it is `old`. If the data has this name, the heading was meant as a row.
    heading: str | None


def read_lookup(path: str) -> Lookup:
    """The columns `old` and `new`, or else the only two."""
    table, _ = read_table(path)
    data = {name: table[name].combine_chunks() for name in table.column_names}
    headers = {plain_header(name): name for name in data}
    names = [name for name in data if len(data) == 2 or plain_header(name) not in ROW_NUMBER_HEADERS]
    if {"old", "new"} <= headers.keys():
        found = Lookup(data[headers["old"]], data[headers["new"]], None)
    elif len(names) == 2 and names[1]:
        # pandas writes an index last in Parquet.
        old, new = sorted(names, key=lambda name: plain_header(name) not in ("old", *ROW_NUMBER_HEADERS))
        found = Lookup(data[old], data[new], old or None)
    else:
        raise DataError(f"its header ({some(data)}) does not tell old names from new ones; {_REMEDY}")
    if not len(found.old):
        raise DataError(f"it has no rows under its header ({some(data)}); {_REMEDY}")
    return found


def targets(old: list[str], new: list[str | None]) -> dict[str, str | None]:
    """Each old name's new one. A row may be repeated, but not contradicted."""
    found: dict[str, str | None] = {}
    for name, target in zip(old, new, strict=True):
        if found.setdefault(name, target) != target:
            both = " and ".join("a blank" if one is None else repr(one) for one in (found[name], target))
            raise DataError(f"it gives {name!r} two new names, {both}; keep one row for each old name")
    return found


def no_header(heading: str) -> DataError:
    return DataError(f"its first line is taken as a header, but {heading!r} is in the data; add a first line old,new")
