"""An obs column over a whole dataset, joined by value from pieces of any type."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import frames
from cellfeed_proto.errors import DataError, nearest, one_line
from cellfeed_proto.keyed import digest
from cellfeed_proto.labels import as_written
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text, is_number, text_digest
from cellfeed_server.lazy import cached_property
from cellfeed_server.sources.base import Values
from cellfeed_server.work import slabs

Piece = Values | int  # A count stands for that many missing values.
SEARCHED_LABELS = 5_000  # For the nearest to a misspelled one.


@dataclass(eq=False)
class JoinedColumn:
    """Codes into `labels`, with -1 for missing; or numbers, where floats are missing as NaN and others by `mask`."""

    values: Array
    labels: pa.Array | None = None
    mask: Array | None = None
    mixed_precision: bool = False  # Some sources hold it as float32 and others as float64.
    mixed_kinds: bool = False  # Some sources hold numbers and others labels.
    orders: tuple[tuple[str, ...], ...] = ()  # The text labels of each ordered categorical in it, from low to high.
    unused: frozenset[str] = frozenset()  # Text labels that a categorical lists and no cell has.

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.labels, self.mask) if part is not None)

    @cached_property
    def digest(self) -> str:
        labels = "" if self.labels is None else text_digest(self.labels)
        return digest(str(self.values.dtype), self.values, labels, "" if self.mask is None else self.mask)

    def parts(self) -> tuple[dict[str, Any], dict[str, pa.Array]]:
        """As plain data and arrays, for the disk cache."""
        facts = {
            "mixed_precision": self.mixed_precision,
            "mixed_kinds": self.mixed_kinds,
            "orders": self.orders,
            "unused": sorted(self.unused),
        }
        arrays = {"values": self.values, "labels": self.labels, "mask": self.mask}
        return facts, {key: pa.array(array) for key, array in arrays.items() if array is not None}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, pa.Array]) -> "JoinedColumn":
        return cls(
            values=arrays["values"].to_numpy(zero_copy_only=False, writable=True),
            labels=arrays.get("labels"),
            mask=arrays["mask"].to_numpy(zero_copy_only=False) if "mask" in arrays else None,
            mixed_precision=facts["mixed_precision"],
            mixed_kinds=facts["mixed_kinds"],
            orders=tuple(map(tuple, facts["orders"])),
            unused=frozenset(facts["unused"]),
        )

    def missing(self, rows: Array | slice = slice(None)) -> Array:
        values = self.values[rows]
        if self.labels is not None:
            return values < 0
        if values.dtype.kind == "f":
            return np.isnan(values)
        return np.zeros(len(values), np.bool_) if self.mask is None else self.mask[rows]

    def as_labels(self) -> "JoinedColumn":
        """The column with each distinct number as a label."""
        if self.labels is not None:
            return self
        parts = [*slabs(len(self.values))] or [slice(0)]
        labels = distinct_in_slabs(self.values[slab][~self.missing(slab)] for slab in parts)
        values = np.empty(len(self.values), code_type(len(labels)))
        for slab in parts:
            values[slab] = np.where(self.missing(slab), -1, labels.searchsorted(self.values[slab]))
        column = JoinedColumn(values, pa.array(labels))
        return _without_doubles(column) if self.mixed_precision else column

    def take(self, rows: Array) -> pa.Array:
        """Codes or numbers, as they go into a frame."""
        if self.mask is None and self.values.dtype.kind != "b":
            return frames.numbers(self.values[rows])
        return pa.array(self.values[rows], mask=None if self.mask is None else self.mask[rows])

    def decoded(self, rows: Array) -> pa.Array:
        """Labels or numbers."""
        values = self.values[rows]
        return self.take(rows) if self.labels is None else self.labels.take(pa.array(values, mask=values < 0))


def code_type(n_labels: int) -> np.dtype[Any]:
    return np.min_scalar_type(-n_labels - 1)


def distinct_in_slabs(parts: Iterable[Array]) -> Array:
    """The sorted values that occur in one or more arrays, of which only one is held at a time."""
    return _distinct(np.concatenate([_distinct(part) for part in parts]))


def _distinct(values: Array) -> Array:
    """`np.unique` hashes integers, which for many distinct ones is several times slower and larger than sorting."""
    ordered = np.sort(values)
    return np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))


def common_type(kinds: Iterable[pa.DataType]) -> np.dtype[Any]:
    dtypes = {np.dtype(kind.to_pandas_dtype()) for kind in kinds}
    result = np.result_type(*dtypes)
    # NumPy would turn uint64 beside a signed type into floats.
    return np.dtype(np.int64) if result.kind == "f" and all(dtype.kind != "f" for dtype in dtypes) else result


def join(name: str, pieces: Iterable[Piece]) -> JoinedColumn:
    """The column that pieces make end to end. It has labels if any piece with a value in it is not plain numbers."""
    parts: list[pa.Array | int] = []
    nullable = False
    orders: dict[tuple[str, ...], None] = {}
    try:
        for piece in pieces:
            if isinstance(piece, int):
                parts.append(piece)
            else:
                nullable |= piece.nullable
                if getattr(piece.array.type, "ordered", False) and not is_number(piece.array.type.value_type):
                    orders[tuple(as_text(piece.array.dictionary).to_pylist())] = None
                parts.append(piece.array if is_number(piece.array.type) else _encoded(piece.array))
        # A piece with no value in it has whatever type its writer chose, and gets no say.
        blanked = [part if isinstance(part, int) or not _all_missing(part) else len(part) for part in parts]
        parts = parts if all(isinstance(part, int) for part in blanked) else blanked
        telling = [part for part in parts if not isinstance(part, int)]
        kinds = {array.type if is_number(array.type) else array.dictionary.type for array in telling}
        mixed_precision = {pa.float32(), pa.float64()} <= kinds and all(map(is_number, kinds))
        if telling and all(is_number(array.type) for array in telling):
            return replace(_numbers(parts, common_type(kinds), nullable), mixed_precision=mixed_precision)
        column = _without_doubles(_labelled(parts)) if mixed_precision else _labelled(parts)
        return replace(column, mixed_kinds=any(is_number(array.type) for array in telling), orders=tuple(orders))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"column {name!r} cannot be served exactly ({one_line(error)}); store it as one plain type"
        ) from None


def nearest_label(text: str, labels: pa.Array) -> str:
    """A remedy for a label that no cell has."""
    texts = as_text(labels)
    other_case = texts.filter(pc.equal(pc.utf8_lower(texts), text.lower()))
    return nearest(text, (other_case if len(other_case) else texts)[:SEARCHED_LABELS].to_pylist())


def _without_doubles(column: JoinedColumn) -> JoinedColumn:
    """Makes one label of a float64 and its rounding to float32."""
    assert column.labels is not None
    stored = column.labels.to_numpy()
    written = as_written(stored)
    labels, codes = np.unique(np.where(np.isin(written, stored), written, stored), return_inverse=True)
    return JoinedColumn(np.append(codes, -1).astype(code_type(len(labels)))[column.values], pa.array(labels))


def _all_missing(array: pa.Array) -> bool:
    return not len(array) or bool(pc.all(pc.is_null(array, nan_is_null=True)).as_py())


def _encoded(array: pa.Array) -> pa.Array:
    """A dictionary array of text or numbers, with narrow codes."""
    if not pa.types.is_dictionary(array.type):
        if is_number(array.type):
            array = pc.if_else(pc.is_null(array, nan_is_null=True), pa.scalar(None, array.type), array)
        array = (array if is_number(array.type) else as_text(array)).dictionary_encode()
    labels = array.dictionary if is_number(array.dictionary.type) else as_text(array.dictionary)
    codes = array.indices.cast(pa.from_numpy_dtype(code_type(len(labels))))
    return pa.DictionaryArray.from_arrays(codes, labels, safe=False)


def _numbers(parts: list[Any], dtype: np.dtype[Any], nullable: bool) -> JoinedColumn:
    sizes = [part if isinstance(part, int) else len(part) for part in parts]
    values = np.full(sum(sizes), np.nan if dtype.kind == "f" else 0, dtype)
    masked = dtype.kind != "f" and (
        nullable or any(part if isinstance(part, int) else part.null_count for part in parts)
    )
    mask, start = np.ones(len(values), np.bool_) if masked else None, 0
    for part, size in zip(parts, sizes, strict=True):
        if not isinstance(part, int):
            part = part.cast(pa.from_numpy_dtype(dtype))
            filled = part if dtype.kind == "f" else part.fill_null(dtype.type(0).item())
            values[start : start + size] = filled.to_numpy(zero_copy_only=False)
            if mask is not None:
                mask[start : start + size] = part.is_null().to_numpy(zero_copy_only=False)
        start += size
    return JoinedColumn(values, mask=mask)


def _labelled(parts: list[Any]) -> JoinedColumn:
    """Labels are the values that occur, sorted, so they do not depend on how any file lists its categories."""
    parts = [part if isinstance(part, int) else _encoded(part) for part in parts]
    arrays = [part for part in parts if not isinstance(part, int)]
    if arrays and all(is_number(array.dictionary.type) for array in arrays):
        kind = pa.from_numpy_dtype(common_type(array.dictionary.type for array in arrays))
        lists = [array.dictionary.cast(kind) for array in arrays]
    else:
        kind, lists = pa.large_string(), [as_text(array.dictionary) for array in arrays]
    used = pa.chunked_array([own.take(array.indices.unique()) for own, array in zip(lists, arrays, strict=True)], kind)
    labels = used.unique()
    labels = labels.filter(pc.invert(pc.is_null(labels, nan_is_null=True)))
    labels = labels.take(pc.sort_indices(labels))
    found = pc.index_in(pa.chunked_array(lists, kind), value_set=labels).fill_null(-1).to_numpy()
    codes = np.full(sum(part if isinstance(part, int) else len(part) for part in parts), -1, code_type(len(labels)))
    start = first = 0
    for part in parts:
        if not isinstance(part, int):
            table = np.append(found[first : first + len(part.dictionary)], -1).astype(codes.dtype)
            codes[start : start + len(part)] = table[part.indices.fill_null(-1).to_numpy()]
            first += len(part.dictionary)
        start += part if isinstance(part, int) else len(part)
    unused = pa.chunked_array(lists, kind).filter(found < 0).unique().drop_null()[:SEARCHED_LABELS]
    return JoinedColumn(codes, labels, unused=frozenset(as_text(unused).to_pylist()))
