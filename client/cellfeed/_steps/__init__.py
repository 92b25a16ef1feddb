"""Preprocessing. A step is one file: its frozen options, which check themselves, and the kernel that carries it out.

Steps are fused where that is quicker, so none is called on a batch. Each writes its part of a `Recipe`, which
`pipeline.py` carries out. A new step also goes in `STEPS` there, and among the package's public names.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cellfeed._arrays import Csr
from cellfeed._memory import Buffers
from cellfeed._steps.tokens import Tokeniser
from cellfeed_proto.native import Array

TOTALS = "obs/feed_total"


@dataclass
class Recipe:
    """What the steps ask for, in the order in which it is done."""

    fields: list[str] = field(default_factory=list)  # That the server must send.
    is_random: bool = False
    per_cell: bool = False  # Whether random choices are keyed on the cell, and not on its place in the stream.
    # From X, the cells' totals and their keys, to a new X and new totals.
    thin: Callable[[Csr, Array | None, Array], tuple[Csr, Array]] | None = None
    target_sum: float | None = None
    total_of_genes: bool = False  # Whether that is of the streamed genes, and not of all of the source's.
    log: bool = False
    tokeniser: Callable[[Sequence[str]], Tokeniser] | None = None  # Made from the genes.
    has_token_values: bool = False
    masker: Callable[[Tokeniser], Any] | None = None
    masks_values: bool = False
    # By text field: from its addresses and sizes, and the cells' keys, to more parts of the batch.
    from_text: dict[str, Callable[[Array, Array, Array, Buffers], dict[str, Array]]] = field(default_factory=dict)
    own: Callable[[dict[str, Any], Array], Any] | None = None  # From a finished batch, and a seed for each cell.


class Step:
    stage: ClassVar[int]  # Steps come in this order, with at most one from each stage.
    needs_matrix: ClassVar[bool] = True
    fit_scales: ClassVar[tuple[str, ...] | None] = None  # The kinds of stored values that it can take, or None for any.

    def add_to(self, recipe: Recipe) -> None:
        """For cellfeed's own use. The steps before this one have written their parts."""
        raise NotImplementedError

    def for_inference(self) -> "Step | None":
        """What `from_provenance` puts in its place: a step that hides nothing, and draws by the cell alone."""
        return self
