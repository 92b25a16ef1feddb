"""Orders, splits and columns. Each is frozen and checks itself."""

import math
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from typing import Any, Literal

from cellfeed import _checks as check
from cellfeed import _migrations
from cellfeed_proto import labels, limits
from cellfeed_proto.errors import Error, nearest, short, some


@dataclass(frozen=True)
class Shuffle:
    """Permutes blocks of consecutive selected rows over the whole dataset, then the rows within each window.

    `block_size="auto"` suits the block to the sources' chunks, and the window too if it is left at its default.
    With `bucket_by`, each window is runs of `bucket_size` cells with like values in that column, in random order.
    """

    block_size: int | Literal["auto"] = 64
    window: int = 65_536
    bucket_by: str | None = None
    bucket_size: int = 256

    def __post_init__(self) -> None:
        if not (isinstance(self.block_size, str) and self.block_size == "auto"):
            name = "block_size (a number, or 'auto')" if isinstance(self.block_size, str) else "block_size"
            check.settle(self, block_size=check.whole(name, self.block_size, 1, limits.EPOCH_LENGTH))
        check.settle(self, window=check.whole("window", self.window, 1, limits.WINDOW))
        check.settle(self, bucket_size=check.whole("bucket_size", self.bucket_size, 1, limits.WINDOW))
        if self.bucket_by is not None:
            check.text("bucket_by", self.bucket_by)
        elif self.bucket_size != Shuffle.bucket_size:
            raise Error("bucket_size does nothing by itself; pass bucket_by, such as 'feed_detected'")


@dataclass(frozen=True)
class Sequential:
    """The stored order, or that of `rows=`."""


@dataclass(frozen=True)
class Weighted:
    """Draws `cells` cells an epoch (by default, as many as are selected).

    With `by`, classes get equal shares, or those that the mapping `weights` gives. Without it, `weights` may name a
    numeric column of weights for each cell. With `replace=False`, each class is walked in a block shuffle of its own.
    """

    by: str | Many[str] | None = None
    weights: str | Mapping[Any, float] | None = None
    cells: int | None = None
    replace: bool = True

    def __post_init__(self) -> None:
        by = check.texts("by", self.by)
        weights = self.weights
        if hasattr(weights, "items"):
            if len(by) != 1:
                raise Error("a mapping of weights needs the one column whose labels it lists; pass by=")
            weights = {labels.spelling(k): check.number(f"weights[{short(k)}]", v, 0) for k, v in weights.items()}  # type: ignore[union-attr]
            if not any(weights.values()):
                raise Error("weights gives no class a share; make at least one positive")
        elif weights is not None and (by or not isinstance(weights, str)):
            raise Error(f"weights={short(weights)} is wrong; give a mapping with by=, or a column's name without it")
        cells = None if self.cells is None else check.whole("cells", self.cells, 1, limits.EPOCH_LENGTH)
        check.settle(self, by=by, weights=weights, cells=cells, replace=check.flag("replace", self.replace))


@dataclass(frozen=True)
class Controls:
    """Pairs each cell with one that passes `where` and has the same values in the `match` columns.

    Controls come from the dataset's own `sources`, and unless `cross_split`, from its split and `rows`. They obey each
    `and` term of its `where` that uses no column of their own. `missing="drop"` leaves out cells with no control.
    """

    where: str
    match: str | Many[str] = ()
    missing: Literal["error", "drop"] = "error"
    cross_split: bool = False

    def __post_init__(self) -> None:
        check.text("where", self.where)
        check.choice("missing", self.missing, ("error", "drop"))
        check.settle(
            self, match=check.texts("match", self.match), cross_split=check.flag("cross_split", self.cross_split)
        )


@dataclass(frozen=True)
class Grouped:
    """Batches of whole sets, each of `size` consecutive cells that share their values in the `by` columns.

    Sets are cut afresh each epoch. A short one is filled with draws from itself, or with `short="drop"` left out.
    """

    by: str | Many[str]
    size: int
    controls: Controls | None = None
    short: Literal["resample", "drop"] = "resample"

    def __post_init__(self) -> None:
        check.choice("short", self.short, ("resample", "drop"))
        if not isinstance(self.controls, Controls | None):
            raise Error(f"controls={short(self.controls)} is wrong; give Controls(where, match)")
        check.settle(self, by=check.texts("by", self.by), size=check.whole("size", self.size, 1, limits.BATCH_SIZE))
        if not self.by:
            raise Error("Grouped has no column in by; name at least one")


@dataclass(frozen=True, eq=False)
class Batches:
    """The caller's own batches. `sampler` is any iterable of lists of selected rows, numbered as in `batch["index"]`.

    Sizes may differ, and rows may repeat. Rank r of w takes batches r, r + w and so on, unless `sharded` says that each
    rank's sampler gives only its own. Its `set_epoch` is called before each pass, if it has one. It is asked in the
    trainer's thread, up to 16 steps ahead, or as many as `Connection(prefetch=)` says.
    """

    sampler: Iterable[Any] = field(repr=False)
    sharded: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.sampler, str | Mapping) or not isinstance(self.sampler, Iterable):
            raise Error(f"sampler={short(self.sampler)} is wrong; give an iterable of lists of rows")
        check.settle(self, sharded=check.flag("sharded", self.sharded))


Order = Shuffle | Sequential | Weighted | Grouped | Batches


@dataclass(frozen=True)
class Neighbors:
    """Gives each cell the `k` nearest by the coordinates `obsm`, or its neighbours in the stored graph `obsp`.

    A neighbour shares the cell's values in the `within` columns: by default, its source. It passes the dataset's
    `sources` and `where`, and unless `cross_split`, its split and `rows`.
    """

    obsm: str | None = None
    obsp: str | None = None
    k: int | None = None
    within: str | Many[str] | None = None
    cross_split: bool = False

    def __post_init__(self) -> None:
        if (self.obsm is None) == (self.obsp is None):
            raise Error("Neighbors needs one of obsm, which names coordinates, and obsp, which names a stored graph")
        if self.obsp is not None:
            check.text("obsp", self.obsp)
            if self.k is not None:
                raise Error("a stored graph does not say whether its nearest are its largest values; leave k out")
        elif self.k is None:
            raise Error(f"Neighbors(obsm={short(self.obsm)}) needs the number of neighbours; pass k=, such as 8")
        else:
            check.text("obsm", self.obsm)
            check.settle(self, k=check.whole("k", self.k, 1, limits.NEIGHBORS))
        within = check.texts("within", self.within)
        check.settle(self, within=within or None, cross_split=check.flag("cross_split", self.cross_split))


@dataclass(frozen=True)
class Split:
    """Part `name` of disjoint `parts`: all shares, or all lists of values of `by` with at most one "rest".

    Cells that share their value of `by` stay together. It is required: a column such as the donor, "feed_name" to
    split cell by cell, or "feed_cell" to do so on the source's id and the name. With several columns in `by`, a group
    is a tuple of their values. Cells that lack one go to the part `missing`.

    Cells that pass the filter `by_cell`, such as a screen's controls, are split by name whatever their group: with the
    parts' shares, or equally among parts that list groups.
    """

    name: str
    parts: Mapping[str, Any]
    by: str | Many[str] | None = None
    seed: int = 0
    missing: str | None = None
    by_cell: str | None = None

    def __post_init__(self) -> None:
        if self.by_cell is not None:
            check.text("by_cell", self.by_cell)
        if self.by is None:
            raise Error(
                "Split needs by=, the column whose cells stay on one side, such as by='donor'. To split cell by cell, "
                "pass by='feed_name'; for the parts that a Split with no by used to give, pass by='feed_cell'"
            )
        columns = check.texts("by", self.by)
        if len(set(columns)) < len(columns) or not columns:
            raise Error(f"by={short(self.by)} is wrong; name one column or more, each once")
        if not isinstance(self.parts, Mapping):
            raise Error(f"parts={short(self.parts)} is wrong; give a mapping such as {{'train': 0.9, 'val': 0.1}}")
        names = check.texts("parts", list(self.parts))
        for name in (self.name,) if self.missing is None else (self.name, self.missing):
            if name not in names:
                raise Error(f"the split has no part {short(name)}; {nearest(str(name), names)}")
        parts: dict[str, Any] = {}
        for name, part in self.parts.items():
            if isinstance(check.scalar(part) if not hasattr(part, "__len__") else part, int | float):
                parts[name] = check.number(f"the share of {name!r}", part, 0)
            else:
                groups = sorted(part, key=str) if isinstance(part, set | frozenset) else check.items(name, part)
                is_rest = isinstance(part, str) and part == "rest"
                parts[name] = "rest" if is_rest else [*dict.fromkeys(_group(group, columns) for group in groups)]
        shares = [part for part in parts.values() if isinstance(part, float)]
        if shares and (len(shares) < len(parts) or not all(shares) or not math.isclose(sum(shares), 1, abs_tol=1e-6)):
            raise Error(
                f"parts={short(self.parts)} is wrong; give positive shares that sum to 1, or only lists of groups"
            )
        if list(parts.values()).count("rest") > 1:
            raise Error("of parts that list their groups, at most one may be 'rest'")
        by = columns if len(columns) > 1 else columns[0]
        check.settle(self, parts=parts, by=by, seed=check.whole("seed", self.seed, 0, 2**64 - 1))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check.settle(self, **_migrations.current_split(stored))


def _group(values: Any, columns: tuple[str, ...]) -> str | tuple[str, ...]:
    spelled = tuple(map(labels.spelling, check.items("a group", values)))
    if len(columns) <= 1:
        return spelled[0] if len(spelled) == 1 else labels.spelling(values)
    if len(spelled) != len(columns):
        raise Error(f"the group {short(values)} is wrong; give a tuple with a value for each of {some(columns)}")
    return spelled


@dataclass(frozen=True)
class Labels:
    """A column with its codes pinned by `vocab`: a list of labels, or a mapping from label to id.

    A cell with no label gets the id `missing`. A label that `vocab` lacks is an error, or gets the id `unknown`.
    """

    column: str
    vocab: Many[Any] | Mapping[Any, int] = field(repr=False)
    missing: int = -1
    unknown: Literal["error"] | int = "error"

    def __post_init__(self) -> None:
        check.text("column", self.column)
        unknown = (
            "error" if self.unknown == "error" else check.whole("unknown (an id, or 'error')", self.unknown, -(2**63))
        )
        check.settle(
            self, vocab=vocabulary(self.vocab), missing=check.whole("missing", self.missing, -(2**63)), unknown=unknown
        )


@dataclass(frozen=True)
class Text:
    """A column as a list of strings. A missing one is "", and is marked in `obs_missing`."""

    column: str

    def __post_init__(self) -> None:
        check.text("column", self.column)


def vocabulary(vocab: Any) -> dict[Any, int]:
    """A list or a mapping, as a mapping to ids."""
    if isinstance(vocab, str):
        raise Error(f"vocab={short(vocab)} is one string; give a list of names, or a mapping from name to id")
    if hasattr(vocab, "items"):
        return {check.scalar(name): check.whole(f"vocab[{short(name)}]", id_, -(2**63)) for name, id_ in vocab.items()}
    names = [check.scalar(name) for name in check.items("vocab", vocab)]
    ids = {name: place for place, name in enumerate(names)}
    if len(ids) < len(names):
        twice = dict.fromkeys(name for place, name in enumerate(names) if ids[name] != place)
        raise Error(f"vocab lists {some(twice)} more than once; list each once")
    return ids
