"""`where=` filters, in SOMA's value_filter syntax. The text is parsed and walked; it is never run.

A missing value (NaN included) makes a comparison unknown, as in SQL, and only cells that are surely true are kept.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, Exhausted, nearest, short, some
from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_server.dataset.columns import SEARCHED_LABELS, JoinedColumn, nearest_label
from cellfeed_server.work import Work

Texts = Callable[[slice], pa.Array]  # Reads a stretch of a column of text.
WILDCARDS = frozenset("*?[")  # In the patterns of a share.
_ARROW = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_NUMBER = re.compile(r"[0-9]{1,30}(?:\.[0-9]{1,30})?")
Truth = tuple[Array, Array]  # Surely true; surely false.
Columns = Mapping[str, JoinedColumn | Texts]
Test = Callable[[list["Comparison"], slice], Truth]  # Takes one comparison for each of the filter's terms.

_OPERATORS: dict[type, tuple[str, type]] = {
    ast.Eq: ("eq", ast.Eq),
    ast.NotEq: ("ne", ast.NotEq),
    ast.Lt: ("lt", ast.Gt),
    ast.LtE: ("le", ast.GtE),
    ast.Gt: ("gt", ast.Lt),
    ast.GtE: ("ge", ast.LtE),
}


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

    def findings(self) -> Iterator[Finding]:
        """After the last slab."""
        column, subject = self._column, Subject("column", self._name)
        if self._misplaced:
            wrong = some(self._misplaced, 3)
            cause = f"{self._name!r} holds text, so {wrong} would be on the wrong side of {self._given[0]!r}"
            remedy = "list the labels with `in`, or serve a column of numbers with the option numeric"
            yield Finding("text_order", cause, remedy, subject)
        if isinstance(column, JoinedColumn):
            absent = [label for label in self._absent if label not in column.unused]
            labels = column.labels
        else:
            absent, labels = self._absent, column(self._first_texts or slice(0, 1)) if self._absent else None
            if labels is not None and len(absent) < len(self._given):
                # A list of cells' names may be from before some were filtered out, so only another case shows a slip.
                in_other_case = pc.is_in(pc.utf8_lower(pa.array(absent, labels.type)), pc.utf8_lower(labels))
                absent = list(compress(absent, in_other_case.to_pylist()))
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


class Outcome(NamedTuple):
    passing: Array
    undecided: Array  # The cells that fail only for want of a value.
    comparisons: list[Comparison]


class Filter:
    def __init__(self, text: str) -> None:
        limits.within("the filter's length", len(text), limits.FILTER_CHARS, "pass row numbers as rows=")
        self.text = text
        self.columns: dict[str, None] = {}  # In the order written.
        self.shares: dict[str, tuple[str, ...]] = {}  # The patterns of each `share(...)`, by a name for it.
        self.asks_for_missing: set[str] = set()  # The columns that it compares with None.
        self._terms: list[tuple[str, str | None, list[Any]]] = []  # Column, ordering operator and values.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(f"(\n{text}\n)", mode="eval").body
        except (SyntaxError, ValueError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else str(error)
            raise self._wrong(f"it cannot be parsed ({reason}); write it like tissue == 'lung' and n > 200") from None
        except (RecursionError, MemoryError):
            raise Exhausted(f"the filter nests deeper than the limit of {limits.FILTER_DEPTH}; flatten it") from None
        self._tree, self._test = tree, self._compile(tree, 0)

    def apply(self, columns: Columns, n_cells: int, work: Work) -> Outcome:
        """`columns` has an entry for each of `self.columns` and `self.shares`."""
        comparisons = [Comparison(name, columns[name], how, given, self._wrong) for name, how, given in self._terms]
        passing, undecided = np.empty(n_cells, np.bool_), np.empty(n_cells, np.bool_)
        for slab in work.slabs(n_cells):
            true, false = self._test(comparisons, slab)
            passing[slab], undecided[slab] = true, ~(true | false)
        return Outcome(passing, undecided, comparisons)

    def and_terms(self) -> list["Filter"]:
        """Filters that a cell passes all of just when it passes this one."""
        return [Filter(ast.unparse(term)) for term in _conjuncts(self._tree)]

    def findings(self) -> Iterator[Finding]:
        """What its text alone shows."""
        if any(name in self.shares and any(value > 1 for value in given) for name, _, given in self._terms):
            yield Finding("share_above_one", "the filter compares a share with more than 1", "write 20% as 0.2", CELLS)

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
            return lambda comparisons, slab: inner(comparisons, slab)[::-1]
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            return _combine([self._comparison(*term) for term in zip(sides, node.ops, sides[1:], strict=False)], True)
        if (name := _column_name(node)) is not None:
            return self._term(name, ast.Eq, [True])
        raise self._wrong("it may hold only comparisons of a column with a value, joined by and, or and not")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Test:
        kind: type = {ast.Is: ast.Eq, ast.IsNot: ast.NotEq}.get(type(op), type(op))
        name = self._subject(left)
        if name is None and kind in _OPERATORS and self._subject(right) is not None:
            name, right, kind = self._subject(right), left, _OPERATORS[kind][1]
        if name is None:
            raise self._wrong(
                "each comparison needs a column; put & and | terms in brackets, and odd names in attr('...')"
            )
        if kind in _OPERATORS:
            return self._term(name, kind, [self._literal(right)])
        if not isinstance(right, ast.List | ast.Tuple | ast.Set):
            raise self._wrong(f"`in` takes a list; write {name} in ['a', 'b']")
        return self._term(name, kind, [self._literal(item) for item in right.elts])

    def _subject(self, node: ast.expr) -> str | None:
        """The name of a column, or of a `share` of some patterns."""
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "share"):
            return _column_name(node)
        items = [item for one in node.args for item in (one.elts if isinstance(one, ast.List | ast.Tuple) else [one])]
        literals = [self._literal(item) if isinstance(item, ast.Constant) else None for item in items]
        patterns = tuple(literal for literal in literals if isinstance(literal, str))
        if node.keywords or not patterns or len(patterns) < len(literals):
            raise self._wrong("share takes patterns for genes, in quotes; write it like share('MT-*') < 0.2")
        name = f"share({', '.join(map(repr, patterns))})"
        self.shares[name] = patterns
        every = [pattern for own in self.shares.values() for pattern in own]
        wild = [pattern for pattern in every if WILDCARDS.intersection(pattern)]
        limits.within("the number of shares", len(self.shares), limits.SHARES, "list several patterns in one")
        limits.within("the number of patterns", len(every), limits.FILTER_TERMS, "use *")
        limits.within("the number of patterns with * ? or [", len(wild), limits.WILDCARD_PATTERNS, "name the genes")
        limits.within("the length of a pattern", max(map(len, patterns)), limits.PATTERN_CHARS, "shorten it")
        return name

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
        number = len(self._terms)
        limits.within("the number of comparisons", number + 1, limits.FILTER_TERMS, "use `in` with a list")
        negated, ordered = kind in (ast.NotEq, ast.NotIn), kind not in (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
        given = [value for value in values if value is not None]
        if ordered and not given:
            raise self._wrong(f"None has no order; write {name} != None")

        asks_for_missing = len(given) < len(values)
        if name not in self.shares:
            self.columns[name] = None
        self._terms.append((name, _OPERATORS[kind][0] if ordered else None, given))
        if asks_for_missing:
            self.asks_for_missing.add(name)

        def test(comparisons: list[Comparison], slab: slice) -> Truth:
            hit, missing = comparisons[number](slab)
            truth = (hit | missing if asks_for_missing else hit & ~missing), ~hit & ~missing
            return truth[::-1] if negated else truth

        return test


def _conjuncts(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [term for part in node.values for term in _conjuncts(part)]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        return [*_conjuncts(node.left), *_conjuncts(node.right)]
    return [node]


def _combine(tests: list[Test], every: bool) -> Test:
    def test(comparisons: list[Comparison], slab: slice) -> Truth:
        true, false = tests[0](comparisons, slab)
        for other in tests[1:]:
            also_true, also_false = other(comparisons, slab)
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
