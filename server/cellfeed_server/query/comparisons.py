"""One comparison of a filter, made on a slab of cells at a time."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_server.dataset.columns import SEARCHED_LABELS, JoinedColumn, nearest_label

Texts = Callable[[slice], pa.Array]  # Reads a stretch of a column of text.
_ARROW = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_NUMBER = re.compile(r"[0-9]{1,30}(?:\.[0-9]{1,30})?")


class Comparison:
    """`how` names an ordering operator, or is None for "equal to one of `given`". `wrong` makes the errors."""

    def __init__(
        self, name: str, column: JoinedColumn | Texts, how: str | None, given: list[Any], wrong: Callable[[str], Error]
    ) -> None:
        self._name, self._column, self._how, self._given, self._wrong = name, column, how, given, wrong
        self._absent: list[Any] = []  # Given labels that no cell has had so far.
        self._misplaced: list[str] = []
        self._first_texts: slice | None = None
        if not isinstance(column, JoinedColumn):
            self._absent = given
        elif column.labels is not None:
            self._label_hits = np.append(self._labels(column, column.labels), False)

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

    def findings(self, is_label_elsewhere: Callable[[str, Any], bool]) -> Iterator[Finding]:
        """After the last slab. `is_label_elsewhere` takes the column's name and a label that no cell here has."""
        column, subject = self._column, Subject("column", self._name)
        if self._misplaced:
            wrong = some(self._misplaced, 3)
            cause = f"{self._name!r} holds text, so {wrong} would be on the wrong side of {self._given[0]!r}"
            remedy = "list the labels with `in`, or serve a column of numbers with the option numeric"
            yield Finding("text_order", cause, remedy, subject)
        if isinstance(column, JoinedColumn):
            absent = [label for label in self._absent if label not in column.unused]
            absent, labels = [label for label in absent if not is_label_elsewhere(self._name, label)], column.labels
        else:
            # A list of cells' names may be from before some of them were filtered out.
            absent = self._absent if len(self._absent) == len(self._given) else []
            labels = column(self._first_texts or slice(0, 1)) if absent else None
        if absent and labels is not None and self._how is None:
            remedy = nearest_label(str(absent[0]), labels.drop_null())
            yield Finding(
                "unknown_label",
                f"the filter names {some(absent)}, which no cell has as {self._name!r}",
                remedy,
                subject,
            )

    def _labels(self, column: JoinedColumn, labels: pa.Array) -> Array:
        self._absent = self._given
        if not len(labels):
            return np.empty(0, np.bool_)
        if pa.types.is_large_string(labels.type):
            hit = self._texts(labels)
            if self._how is None:
                return hit
            if column.orders:
                return self._in_stored_order(labels.to_pylist(), column.orders)
            self._misplaced = self._against_numbers_in(labels[:SEARCHED_LABELS].to_pylist(), hit)
            return hit
        hit, self._absent = self._numbers(labels.to_numpy(zero_copy_only=False)), []
        if self._how is None:
            places = np.array(find(self._given, labels), np.int64)
            hit[places[places >= 0]] = True
            self._absent = [self._given[i] for i in np.flatnonzero(places < 0)]
        return hit

    def _in_stored_order(self, labels: list[str], orders: tuple[tuple[str, ...], ...]) -> Array:
        """Each source may list only some of the labels, so a label is below another if any chain of them says so."""
        given = self._given[0]
        if not any(given in order for order in orders):
            known = dict.fromkeys(label for order in orders for label in order)
            raise self._wrong(f"{given!r} has no place in the order of {self._name!r}; {nearest(given, known)}")
        below, above = _before(given, orders), _before(given, tuple(order[::-1] for order in orders))
        if unplaced := [label for label in labels if label != given and (label in below) == (label in above)]:
            raise self._wrong(
                f"the sources do not say, or disagree, whether {some(unplaced, 3)} come before {given!r} in "
                f"{self._name!r}; list the labels with `in`"
            )
        sides = np.array([(label in above) - (label in below) for label in labels])
        return getattr(operator, self._how or "")(sides, 0)

    def _against_numbers_in(self, labels: list[str], hit: Array) -> list[str]:
        """The labels that comparing as text puts on the other side than their numbers do, as E10.5 before E9.5."""
        compare, (form, numbers) = getattr(operator, self._how or ""), _numbers_in(self._given[0])
        parsed = ((label, *_numbers_in(label), bool(as_text)) for label, as_text in zip(labels, hit, strict=False))
        return [label for label, own, values, as_text in parsed if own == form and compare(values, numbers) != as_text]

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


def _before(label: str, orders: tuple[tuple[str, ...], ...]) -> set[str]:
    found, size = set[str](), -1
    while len(found) > size:
        size = len(found)
        for order in orders:
            last = max((place for place, other in enumerate(order) if other == label or other in found), default=0)
            found.update(order[:last])
    return found


def _numbers_in(label: str) -> tuple[str, list[float]]:
    """A label without its numbers, and those."""
    return _NUMBER.sub("#", label), [float(number) for number in _NUMBER.findall(label)]


def _at_one_precision(numbers: Array, given: list[Any]) -> Array:
    """The float64 numbers, with each of `given` in place of its own rounding to float32."""
    for value in (float(value) for value in given if not isinstance(value, str)):
        with np.errstate(over="ignore"):
            numbers = np.where(numbers == np.float32(value), value, numbers)
    return numbers
