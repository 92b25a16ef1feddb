"""What was learnt about a source or a dataset, each note with the part that it is about.

`inspect` shows every note. A trainer is warned of those whose subject its query touches.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple


class Subject(NamedTuple):
    """A layer has the name that it is stored under, whatever the option `layer` serves it as."""

    kind: Literal["cells", "matrix", "layer", "column", "var", "obsm", "modality"]
    name: str = ""


CELLS = Subject("cells")  # Every query touches this.
MATRIX = Subject("matrix")  # Every query of any layer touches this.


class Note(NamedTuple):
    text: str
    subject: Subject | None = None  # None if no result can be wrong for it, so that only `inspect` says it.


class Notes:
    """Each note once, in the order found. Any thread may add one, also while the source is being served."""

    def __init__(self) -> None:
        self._found: dict[Note, None] = {}
        self.on_new: Callable[[], None] | None = None

    def add(self, text: str, subject: Subject | None = None) -> None:
        if (note := Note(text, subject)) not in self._found:
            self._found[note] = None
            if self.on_new is not None:
                self.on_new()

    def __iter__(self) -> Iterator[Note]:
        return iter(list(self._found))

    def __len__(self) -> int:
        return len(self._found)
