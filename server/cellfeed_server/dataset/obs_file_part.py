"""A joined table as some of the dataset's sources see it. Its rows for the other sources are passed over."""

import numpy as np
import pyarrow as pa

from cellfeed_proto.native import Array
from cellfeed_server.dataset.joins import ObsFile
from cellfeed_server.sources.base import Values, offsets_of


class ObsFilePart(ObsFile):
    def __init__(self, whole: ObsFile, starts: Array, numbers: list[int]) -> None:
        """`starts` is each served source's first row, and `numbers` the sources that are kept."""
        self.name, self.findings, self.version, self.columns = whole.name, whole.findings, whole.version, whole.columns
        self._whole, self._starts = whole, offsets_of(np.diff(starts)[numbers])
        self._shifts = starts[numbers] - self._starts[:-1]
        self.matches, self.before_relabelling = whole.matches, whole.before_relabelling

    def unlisted(self, rows: list[Array] | None) -> int:
        parts = [np.arange(self._starts[-1])] if rows is None else rows
        return self._whole.unlisted([part + self._shifts[self._sources_of(part)] for part in parts])

    def _sources_of(self, rows: Array) -> Array:
        return self._starts[:-1].searchsorted(rows, "right") - 1

    def head(self, column: str, length: int) -> pa.Array:
        return self._whole.head(column, length)

    def read(self, column: str, start: int, stop: int) -> Values:
        first, last = self._sources_of(np.array([start, max(start, stop - 1)])).tolist()
        cuts = np.clip(self._starts[first : last + 2], start, stop)
        spans = np.stack([cuts[:-1], cuts[1:]], 1) + self._shifts[first : last + 1, None]
        pieces = [self._whole.read(column, *span) for span in spans.tolist()]
        return pieces[0] if len(pieces) == 1 else Values(pa.concat_arrays([piece.array for piece in pieces]))
