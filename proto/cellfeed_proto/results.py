"""The folder that `predict` writes and `obs_file` serves.

The selected cells, in stored order, are cut into parts of one length. Each part is a Parquet file, whose rows are
numbered by `feed_index`. The manifest is written once, before any part, and readers of Parquet pass over its name.
"""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from cellfeed_proto.errors import DataError, short

FORMAT = 1
MANIFEST = "_cellfeed.json"
UNFINISHED = "UNFINISHED"  # No reader of Parquet passes over this file, so none takes some of the parts for all.
TO_FINISH = "run predict again on every rank, or on one with a dataset that has rank=0 and world_size=1"
INDEX, SOURCE, NAME = IDS = ("feed_index", "feed_source", "feed_name")


@dataclass(frozen=True)
class Manifest:
    run: str  # Random. It tells these results from others of the same cells.
    n_cells: int
    part_cells: int
    columns: dict[str, str]  # Each one's type, such as "float32[64]".
    selection: str  # A hash of the selected rows.
    inputs: str  # A hash of the columns, arrays and companions that the function was given.
    model: dict[str, Any] | None  # Hashes of its weights, and some of its results for one batch.
    source_marks: dict[str, str]  # By id, in hex.
    source_rows: dict[str, list[int]]  # By id, the start and the stop of `feed_index`.
    sources: dict[str, Any]  # As a saved state has them.
    provenance: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if (version := stored["version"]) == FORMAT:
                return cls(**{entry.name: stored[entry.name] for entry in fields(cls)})
        except (ValueError, KeyError, TypeError):
            raise DataError(f"its {MANIFEST} is damaged; copy the folder again, or predict into a new one") from None
        raise DataError(f"it has format version {short(version)}, and this cellfeed reads {FORMAT}; upgrade cellfeed")

    def text(self) -> str:
        return json.dumps({"version": FORMAT, **vars(self)})

    @property
    def parts(self) -> range:
        return range(-(-self.n_cells // self.part_cells))

    def cells_in(self, part: int) -> int:
        return min(self.part_cells, self.n_cells - part * self.part_cells)

    def missing(self, folder: Path) -> list[int]:
        names = set(os.listdir(folder))
        return [part for part in self.parts if part_name(part) not in names]


def part_name(number: int) -> str:
    return f"part-{number:06}.parquet"
