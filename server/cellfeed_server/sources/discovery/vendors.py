"""Which files of a vendor's output are sources. Cell Ranger, Space Ranger, Xenium and CellBender each write the same
cells several times over, beside files that hold no cells.

Files are known by name, with whatever an archive such as GEO put before or after it.
"""

import posixpath
import re
from contextlib import suppress

from cellfeed_proto.errors import DataError
from cellfeed_server.config.urls import is_url
from cellfeed_server.sources.formats.hdf5.file import HdfFile

_MATRIX = re.compile(r"(_bc_matrix|_bc_matrices|feature_cell_matrix|cell_feature_matrix)[^/]*\.h5$")
_MOLECULES = re.compile(r"molecule_info[^/]*\.h5$")
_NO_CELLS = re.compile(r"(feature_slice[^/]*|/analysis)\.h5$")
_XENIUM_VIEWER = re.compile(r"(cells|transcripts|analysis|cell_feature_matrix)\.zarr(\.zip)?$")
_WORK_FOLDER = re.compile(r"(^|(?<=/))(SC|SPATIAL)_[A-Z_]+_CS/.*")
_POOLED = re.compile(r"(multi/count/|multi/)?(raw|filtered)_(feature|probe)_bc_matrix\.h5$")
_BINNED = re.compile(r"(binned_outputs/)?square_(\d+)um/[^/]+$")
_ADVISED_BIN = 8  # Micrometres: the size that Space Ranger's own analyses use.

# A part of a file's name, what stands there in the name of a better file beside it, and why that is better.
_SUPERSEDED = (
    (r"raw(?=_(feature_bc|feature_cell|gene_bc|peak_bc)_matri)", "filtered", "raw counts beside the filtered matrix"),
    (r"raw_probe(?=_bc_matrix)", "filtered_feature", "raw counts beside the filtered matrix"),
    (r"filtered_probe(?=_bc_matrix)", "filtered_feature", "the filtered matrix's cells again, by probe"),
    (r"filtered_tf(?=_bc_matrix)", "filtered_peak", "the peak matrix's cells again, by motif"),
)


def passed_over(paths: list[str], matched: set[str]) -> dict[str, str]:
    """The paths that are not to be served, each with the reason. `matched` are those that a glob itself matched."""
    output = _Output(paths)
    reasons = {path: output.reason(path) or (None if path in matched else output.other_bin(path)) for path in paths}
    return {path: reason for path, reason in reasons.items() if reason}


class _Output:
    """The files found under one path. A file gives way only to another of them."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = set(paths)
        matrices = [path for path in paths if _MATRIX.search(path)]
        self._with_matrix = {posixpath.dirname(path) for path in matrices}
        self._with_samples = _before("per_sample_outs/", matrices)
        self._with_segments = _before("segmented_outputs/", matrices)
        self._with_outs = _before("outs/", matrices)
        self._bins: dict[str, set[int]] = {}
        for path in matrices:
            if match := _BINNED.search(path):
                self._bins.setdefault(path[: match.start()], set()).add(int(match[2]))

    def reason(self, path: str) -> str | None:
        if _MOLECULES.search(path):
            return "molecules, not cells"
        if self._is_auxiliary(path):
            return "a vendor's file that is no matrix of cells"
        if path.endswith(".zarr.zip") and path.removesuffix(".zip") in self._paths:
            return "the same store again, zipped"
        if (match := _WORK_FOLDER.search(path)) and path[: match.start()] in self._with_outs:
            return "a pipeline's working copy"
        if (match := _POOLED.search(path)) and path[: match.start()] in self._with_samples:
            return "the pooled cells, beside each sample's own"
        return self._superseded(path) or self._before_cellbender_filtered(path)

    def other_bin(self, path: str) -> str | None:
        """Visium HD counts one tissue in bins of several sizes, and in segmented cells."""
        if not (match := _BINNED.search(path)) or not (sizes := self._bins.get(path[: match.start()])):
            return None
        if path[: match.start()] in self._with_segments:
            return "the segmented cells' tissue again, in bins"
        best = min(sorted(sizes), key=lambda size: abs(size - _ADVISED_BIN))
        return None if int(match[2]) == best else f"the tissue of the {best} um bins again, in bins of another size"

    def _is_auxiliary(self, path: str) -> bool:
        if _XENIUM_VIEWER.search(path):
            return _XENIUM_VIEWER.sub("cell_feature_matrix.h5", path) in self._paths
        if not _NO_CELLS.search(path):
            return False
        folder = posixpath.dirname(path)
        if path.endswith("/analysis.h5"):
            return folder.removesuffix("/analysis") in self._with_matrix
        return folder in self._with_matrix or posixpath.join(folder, "") in self._bins

    def _superseded(self, path: str) -> str | None:
        if "_bc_matri" not in path and "_cell_matri" not in path:
            return None
        folder, name = posixpath.split(path)
        for part, better, reason in _SUPERSEDED:
            other = re.sub(part, better, name)
            if other != name and posixpath.join(folder, other) in self._paths:
                return reason
        return None

    def _before_cellbender_filtered(self, path: str) -> str | None:
        """Anyone may name two files X.h5 and X_filtered.h5, so the second must show that it is CellBender's."""
        filtered = re.sub(r"(_posterior)?\.h5$", "_filtered.h5", path)
        if filtered != path and filtered in self._paths and not is_url(path):
            with suppress(DataError, OSError), HdfFile(filtered).open() as root:
                marks = ("droplet_latents", "matrix/latent_cell_probability")
                if any(root.get(mark) is not None for mark in marks):
                    return "CellBender's output for every droplet, beside its filtered matrix"
        return None


def _before(folder: str, paths: list[str]) -> set[str]:
    """What leads up to a folder of this name, in the paths that pass through one."""
    return {path[: match.end(1)] for path in paths if (match := re.match(f"(.*/|){folder}", path))}
