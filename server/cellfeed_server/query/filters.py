"""`where=` filters, in SOMA's value_filter syntax. The text is parsed and walked; it is never run.

A missing value (NaN included) makes a comparison unknown, as in SQL, and only cells that are surely true are kept.
"""

import ast
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, Exhausted, short, some
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_server.dataset.columns import Column, nearest_label

Truth = tuple[Array, Array]  # Surely true; surely false.
Columns = Callable[[str], Column]
Test = Callable[[Columns], Truth]

_OPERATORS: dict[type, tuple[str, type]] = {
    ast.Eq: ("eq", ast.Eq),
    ast.NotEq: ("ne", ast.NotEq),
    ast.Lt: ("lt", ast.Gt),
    ast.LtE: ("le", ast.GtE),
    ast.Gt: ("gt", ast.Lt),
    ast.GtE: ("ge", ast.LtE),
}
_ARROW = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


class Filter:
    def __init__(self, text: str) -> None:
        limits.within("the filter's length", len(text), limits.FILTER_CHARS, "pass row numbers as rows=")
        self.text = text
        self.columns: set[str] = set()
        self.asks_for_missing: set[str] = set()  # The columns that it compares with None.
        self.hints: list[str] = []  # After `mask`: about labels that the filter names and no cell has.
        self._terms = 0
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(f"(\n{text}\n)", mode="eval").body
        except (SyntaxError, ValueError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else str(error)
            raise self._wrong(f"it cannot be parsed ({reason}); write it like tissue == 'lung' and n > 200") from None
        except (RecursionError, MemoryError):
            raise Exhausted(f"the filter nests deeper than the limit of {limits.FILTER_DEPTH}; flatten it") from None
        self._test = self._compile(tree, 0)

    def mask(self, columns: Columns) -> Array:
        return self._test(columns)[0]

    def _wrong(self, reason: str) -> Error:
        return Error(f"filter {short(self.text, 120)}: {reason}")

    def _compile(self, node: ast.expr, depth: int) -> Test:
        limits.within("the filter's depth", depth, limits.FILTER_DEPTH, "flatten it, or use `in` with a list")
        if isinstance(node, ast.BoolOp):
            return _combine([self._compile(part, depth + 1) for part in node.values], isinstance(node.op, ast.And))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
            parts = [self._compile(part, depth + 1) for part in (node.left, node.right)]
            return _combine(parts, isinstance(node.op, ast.BitAnd))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not | ast.Invert):
            inner = self._compile(node.operand, depth + 1)
            return lambda columns: inner(columns)[::-1]
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            return _combine([self._comparison(*term) for term in zip(sides, node.ops, sides[1:], strict=False)], True)
        if (name := _column_name(node)) is not None:
            return self._term(name, ast.Eq, [True])
        raise self._wrong("it may hold only comparisons of a column with a value, joined by and, or and not")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Test:
        kind: type = {ast.Is: ast.Eq, ast.IsNot: ast.NotEq}.get(type(op), type(op))
        name = _column_name(left)
        if name is None and kind in _OPERATORS and _column_name(right) is not None:
            name, right, kind = _column_name(right), left, _OPERATORS[kind][1]
        if name is None:
            raise self._wrong(
                "each comparison needs a column; put & and | terms in brackets, and odd names in attr('...')"
            )
        if kind in _OPERATORS:
            return self._term(name, kind, [self._literal(right)])
        if not isinstance(right, ast.List | ast.Tuple | ast.Set):
            raise self._wrong(f"`in` takes a list; write {name} in ['a', 'b']")
        return self._term(name, kind, [self._literal(item) for item in right.elts])

    def _literal(self, node: ast.expr) -> Any:
        node = _only_argument(node, "val") or node
        sign = 1
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
            sign, node = -1 if isinstance(node.op, ast.USub) else 1, node.operand
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            if abs(node.value) < 1e308 or isinstance(node.value, float):
                return node.value if sign > 0 else -node.value
        elif isinstance(node, ast.Constant) and isinstance(node.value, str | None) and sign > 0:
            return node.value and node.value.encode(errors="replace").decode()
        raise self._wrong(
            "a column is compared with a number, quoted text, True, False or None; put & and | terms in brackets"
        )

    def _term(self, name: str, kind: type, values: list[Any]) -> Test:
        self._terms += 1
        limits.within("the number of comparisons", self._terms, limits.FILTER_TERMS, "use `in` with a list")
        negated, ordered = kind in (ast.NotEq, ast.NotIn), kind not in (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
        given = [value for value in values if value is not None]
        if ordered and not given:
            raise self._wrong(f"None has no order; write {name} != None")

        asks_for_missing = len(given) < len(values)
        self.columns.add(name)
        self.asks_for_missing.update([name] * asks_for_missing)

        def test(columns: Columns) -> Truth:
            column = columns(name)
            missing, how = column.missing(), _OPERATORS[kind][0] if ordered else None
            if column.labels is None:
                numbers = _at_one_precision(column.values, given) if column.mixed_precision else column.values
                hit = self._numbers(name, numbers, how, given)
            else:
                hit = np.append(self._labels(name, column.labels, how, given), False)[column.values]
            truth = (hit | missing if asks_for_missing else hit & ~missing), ~hit & ~missing
            return truth[::-1] if negated else truth

        return test

    def _labels(self, name: str, labels: pa.Array, how: str | None, given: list[Any]) -> Array:
        if not len(labels):
            self._note_absent(name, given, labels)
            return np.empty(0, np.bool_)
        if not pa.types.is_large_string(labels.type):
            hit = self._numbers(name, labels.to_numpy(zero_copy_only=False), how, given)
            if how is None:
                places = np.array(find(given, labels), np.int64)
                hit[places[places >= 0]] = True
                self._note_absent(name, [given[i] for i in np.flatnonzero(places < 0)], labels)
            return hit
        if wrong := [value for value in given if not isinstance(value, str)]:
            raise self._wrong(f"column {name!r} holds text, and {short(wrong[0])} is not; put it in quotes")
        wanted = pa.array(given, labels.type)
        named = pc.is_in(labels, wanted)
        self._note_absent(name, wanted.filter(pc.invert(pc.is_in(wanted, labels.filter(named)))).to_pylist(), labels)
        hit = named if how is None else pc.call_function(_ARROW[how], [labels, wanted[0]])
        return hit.to_numpy(zero_copy_only=False)

    def _note_absent(self, name: str, absent: list[Any], labels: pa.Array) -> None:
        if absent:
            self.hints.append(f"{name!r} has no label {some(absent)}: {nearest_label(str(absent[0]), labels)}")

    def _numbers(self, name: str, values: Array, how: str | None, given: list[Any]) -> Array:
        if wrong := [value for value in given if isinstance(value, str)]:
            raise self._wrong(f"column {name!r} holds numbers, and {short(wrong[0])} is text; leave out the quotes")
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


def _combine(tests: list[Test], every: bool) -> Test:
    def test(columns: Columns) -> Truth:
        true, false = tests[0](columns)
        for other in tests[1:]:
            also_true, also_false = other(columns)
            true, false = (true & also_true, false | also_false) if every else (true | also_true, false & also_false)
        return true, false

    return test


def _only_argument(node: ast.expr, function: str) -> ast.expr | None:
    called = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == function
    return node.args[0] if called and isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords else None


def _column_name(node: ast.expr) -> str | None:
    """`name`, `dotted.name` or `attr("any name")`."""
    argument = _only_argument(node, "attr")
    if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
        return argument.value
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None
