"""What stored data of version 1 needs, and today's does not: config files, states, and the disk cache's row files.

The fingerprint, the marks and the split hashes are still version 1's, and stay so through what is said here.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cellfeed_server.store.disk import Disk

_WRITTEN_BY_R = ("h5ad", "zarr", "loom", "h5mu", "mudata zarr", "hdf5 table")
_SURVEY_RUNS = range(2, 9)
Layer = TypeVar("Layer")


def upgraded_datasets(config: dict[str, Any]) -> dict[str, Any]:
    """The datasets of a config file's contents. Version 1, which a file with no version has, named sources by file."""
    datasets = config.get("datasets", {})
    if int(config.get("version", 1)) > 1:
        return dict(datasets)
    return {name: {"ids": "name", **options} for name, options in datasets.items()}


def had_names_for_ids(options: dict[str, Any]) -> bool:
    """For a state that lists no marks, from the options that are set for its dataset. The default was then "name"."""
    return bool(options.get("ids", "name") == "name")


def id_in_its_job(saved_id: str, folders: int) -> str:
    """A state may list a source under a longer id than its job knew it by. Its mark says by how many folders."""
    return saved_id.split("/", folders)[-1]


def fingerprinted_layers(source_format: str, layers: dict[str, Layer]) -> dict[str, Layer]:
    """Version 1 served a Matrix Market file without the matrices beside it."""
    return {"X": layers["X"]} if source_format == "mtx" else layers


def has_sound_old_rows(disk: Disk, survey_file: Callable[[str], str], changed_at: int, is_recorded: bool) -> bool:
    """Whether rows that are filed under a local source's size, time and inode alone may still be served.

    Version 1 kept them through an edit that missed its samples. So they are sound only if its surveys, which it wrote
    before any row, are newer than the source's ctime; or if that has been seen before, and `is_recorded`.
    `survey_file` takes the number of runs that were sampled, as text.
    """
    paths = (Path(disk.folder, survey_file(str(runs))) for runs in _SURVEY_RUNS)
    written = [path.stat().st_mtime_ns for path in paths if path.exists()]
    return (bool(written) or is_recorded) and all(time > changed_at for time in written)


def unlike_old_numbers(source_format: str, stored: np.dtype[Any]) -> list[str]:
    """Parts for the name of a file of rows. Under the bare name, version 1 kept rows that may hold R's NA."""
    from_r = source_format in _WRITTEN_BY_R and stored.kind == "i" and stored.itemsize >= 4
    return ["no NA"] if from_r else []


def unlike_old_texts(source_format: str, column: str | None, codes: set[str]) -> list[str]:
    """The same for a column whose findings have these codes. Version 1 kept its texts as they are stored.

    It took the names of cells, where `column` is None, from another column of some tables.
    """
    if column is None and source_format in ("mtx", "loom"):
        return ["by heading"]
    return ["read_as"] if "read_as" in codes else []
