"""One comparison of a filter, made on a slab of cells at a time."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_server.dataset.columns import JoinedColumn, nearest_label

Texts = Callable[[slice], pa.Array]  # Reads a stretch of a column of text.
_ARROW = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


class Comparison:
    """`how` names an ordering operator, or is None for "equal to one of `given`". `wrong` makes the errors."""

    def __init__(
        self, name: str, column: JoinedColumn | Texts, how: str | None, given: list[Any], wrong: Callable[[str], Error]
    ) -> None:
        self._name, self._column, self._how, self._given, self._wrong = name, column, how, given, wrong
        self._absent: list[Any] = []  # Given labels that no cell has had so far.
        self._first_texts: slice | None = None
        if not isinstance(column, JoinedColumn):
            self._absent = given
        elif column.labels is not None:
            self._label_hits = np.append(self._labels(column.labels), False)

    def __call__(self, slab: slice) -> tuple[Array, Array]:
        """Which cells hit, and which have no value."""
        column = self._column
        if not isinstance(column, JoinedColumn):
            self._first_texts, texts = self._first_texts or slab, column(slab)
            return self._texts(texts), texts.is_null().to_numpy(zero_copy_only=False)
        values = column.values[slab]
        if column.labels is not None:
            return self._label_hits[values], column.missing(slab)
        values = _at_one_precision(values, self._given) if column.mixed_precision else values
        return self._numbers(values), column.missing(slab)

    def hint(self) -> str:
        """After the last slab: what to say about given labels that no cell has, or ""."""
        if not self._absent:
            return ""
        column = self._column
        labels = column.labels if isinstance(column, JoinedColumn) else column(self._first_texts or slice(0, 1))
        assert labels is not None
        remedy = nearest_label(str(self._absent[0]), labels.drop_null())
        return f"{self._name!r} has no label {some(self._absent)}: {remedy}"

    def _labels(self, labels: pa.Array) -> Array:
        self._absent = self._given
        if not len(labels):
            return np.empty(0, np.bool_)
        if pa.types.is_large_string(labels.type):
            return self._texts(labels)
        hit, self._absent = self._numbers(labels.to_numpy(zero_copy_only=False)), []
        if self._how is None:
            places = np.array(find(self._given, labels), np.int64)
            hit[places[places >= 0]] = True
            self._absent = [self._given[i] for i in np.flatnonzero(places < 0)]
        return hit

    def _texts(self, texts: pa.Array) -> Array:
        if wrong := [value for value in self._given if not isinstance(value, str)]:
            raise self._wrong(f"column {self._name!r} holds text, and {short(wrong[0])} is not; put it in quotes")
        wanted = pa.array(self._given, texts.type)
        named = pc.is_in(texts, wanted)
        seen = set(texts.filter(named).unique().to_pylist())
        self._absent = [value for value in self._absent if value not in seen]
        hit = named if self._how is None else pc.call_function(_ARROW[self._how], [texts, wanted[0]])
        return hit.fill_null(False).to_numpy(zero_copy_only=False)

    def _numbers(self, values: Array) -> Array:
        how, given = self._how, self._given
        if wrong := [value for value in given if isinstance(value, str)]:
            raise self._wrong(
                f"column {self._name!r} holds numbers, and {short(wrong[0])} is text; leave out the quotes"
            )
        if values.dtype.kind == "f":
            # So that a float32 column equals the 0.1 that was stored in it.
            with np.errstate(over="ignore"):
                wanted = np.array([float(value) for value in given]).astype(values.dtype)
            return np.isin(values, wanted) if how is None else getattr(operator, how)(values, wanted[0])
        values = values.view(np.uint8) if values.dtype.kind == "b" else values
        if how is not None:
            return getattr(operator, how)(values, given[0])
        span = np.iinfo(values.dtype)
        whole = [int(value) for value in given if span.min <= value <= span.max and value == int(value)]
        return np.isin(values, np.array(whole, values.dtype))


def _at_one_precision(numbers: Array, given: list[Any]) -> Array:
    """The float64 numbers, with each of `given` in place of its own rounding to float32."""
    for value in (float(value) for value in given if not isinstance(value, str)):
        with np.errstate(over="ignore"):
            numbers = np.where(numbers == np.float32(value), value, numbers)
    return numbers
