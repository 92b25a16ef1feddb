"""`where=` filters, in SOMA's value_filter syntax. The text is parsed and walked; it is never run.

A missing value (NaN included) makes a comparison unknown, as in SQL, and only cells that are surely true are kept.
"""

import ast
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, Exhausted, short
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.native import Array
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.query.comparisons import Comparison, Texts
from cellfeed_server.work import Work

Truth = tuple[Array, Array]  # Surely true; surely false.
Columns = Mapping[str, JoinedColumn | Texts]
Test = Callable[[list[Comparison], slice], Truth]  # Takes one comparison for each of the filter's terms.

_OPERATORS: dict[type, tuple[str, type]] = {
    ast.Eq: ("eq", ast.Eq),
    ast.NotEq: ("ne", ast.NotEq),
    ast.Lt: ("lt", ast.Gt),
    ast.LtE: ("le", ast.GtE),
    ast.Gt: ("gt", ast.Lt),
    ast.GtE: ("ge", ast.LtE),
}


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
        limits.within("the number of patterns", sum(map(len, self.shares.values())), limits.FILTER_TERMS, "use *")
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
