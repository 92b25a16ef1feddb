"""The files of a pipeline's output that only its own names tell from sources.

Cell Ranger, Space Ranger, Xenium and CellBender write files that hold no cells, and tissue that is counted again in
other units. They are known with whatever an archive such as GEO put before or after the name.
"""

import posixpath
import re
from contextlib import suppress

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.sources.discovery.files import Unserved
from cellfeed_server.sources.formats.hdf5.file import LocalHdfFile
from cellfeed_server.sources.formats.matrix_market.names import MARKET_SUFFIXES, genome_folder, is_matrix_market
from cellfeed_server.sources.storage.opening import open_file

_MATRIX = re.compile(r"(_bc_matrix|_bc_matrices|feature_cell_matrix|cell_feature_matrix)[^/]*\.h5$")
_MOLECULES = re.compile(r"molecule_info[^/]*\.h5$")
_NO_CELLS = re.compile(r"(feature_slice[^/]*|/analysis)\.h5$")
_XENIUM_VIEWER = re.compile(r"(cells|transcripts|analysis|cell_feature_matrix)\.zarr(\.zip)?$")
_WORK_FOLDER = re.compile(r"(^|(?<=/))(SC|SPATIAL)_[A-Z_]+_CS/.*")
_POOLED = re.compile(r"(multi/count/|multi/)?(raw|filtered)_(feature|probe)_bc_matrix\.h5$")
_BINNED = re.compile(r"(binned_outputs/)?square_(\d+)um/[^/]+$")
_ADVISED_BIN = 8  # Micrometres: the size that Space Ranger's own analyses use.
_MOTIFS = re.compile(r"(?<=filtered_)tf(?=_bc_matrix[^/]*$)")
_IN_ITS_FOLDER = re.compile(r"(?:(?<=_matrix)|(?<=_matrices)|(?<=_mex))(/[^/]+)?/matrix\.mtx(\.gz)?$")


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
        if _MOTIFS.search(path) and _MOTIFS.sub("peak", path) in self._paths:
            return "the peak matrix's cells again, by motif"
        return self._before_cellbender_filtered(path)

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

    def _before_cellbender_filtered(self, path: str) -> str | None:
        """Anyone may name two files X.h5 and X_filtered.h5, so the second must show that it is CellBender's."""
        filtered = re.sub(r"(_posterior)?\.h5$", "_filtered.h5", path)
        if filtered != path and filtered in self._paths and not is_url(path):
            with suppress(DataError, OSError), LocalHdfFile(filtered).open() as root:
                marks = ("droplet_latents", "matrix/latent_cell_probability")
                if any(root.get(mark) is not None for mark in marks):
                    return "CellBender's output for every droplet, beside its filtered matrix"
        return None


def _before(folder: str, paths: list[str]) -> set[str]:
    """What leads up to a folder of this name, in the paths that pass through one."""
    return {path[: match.end(1)] for path in paths if (match := re.match(f"(.*/|){folder}", path))}


def markets_passed_over(found: list[str], matched: set[str]) -> dict[str, str]:
    """As `vendors.passed_over`, for the Matrix Market files among what was found."""
    paths = [path for path in found if is_matrix_market(path)]
    if not paths:
        return {}
    as_hdf5 = {path: _as_hdf5(path) for path in paths}
    hdf5 = [path for path in found if path.endswith(".h5")]
    of_hdf5 = passed_over([*as_hdf5.values(), *hdf5], {as_hdf5[path] for path in matched if path in as_hdf5})
    of_hdf5 |= dict.fromkeys(hdf5, "the same cells in another format")
    return {path: of_hdf5[as_hdf5[path]] for path in paths if as_hdf5[path] in of_hdf5}


def _as_hdf5(path: str) -> str:
    """The name under which Cell Ranger writes the same matrix in HDF5."""
    return _IN_ITS_FOLDER.sub(lambda match: f"{(match[1] or '').replace('/', '_')}.h5", path)


def markets_of_other_genomes(paths: list[str], spec: SourceSpec) -> tuple[set[str], list[Unserved]]:
    """Where Cell Ranger wrote a folder for each genome: those that `genome` leaves out, and where it chooses none."""
    outputs: dict[str, dict[str, str]] = {}
    for path in filter(is_matrix_market, paths):
        if match := genome_folder(path):
            outputs.setdefault(path[: match.start("genome") - 1], {})[match["genome"]] = path
    others = set[str]()
    unchosen = []
    for folder, genomes in outputs.items():
        if len(genomes) > 1:
            others |= {path for genome, path in genomes.items() if genome != spec.genome}
            if spec.genome is None:
                cause = f"it holds several genomes ({some(genomes)})"
                unchosen.append(Unserved(folder, cause, "choose one with the option genome"))
            elif spec.genome not in genomes:
                unchosen.append(Unserved(folder, f"it has no genome {spec.genome!r}", nearest(spec.genome, genomes)))
    return others, unchosen


def matrix_if_web_folder(url: str, spec: SourceSpec) -> str:
    """The matrix under Cell Ranger's name for it, if the URL is a folder's; else the URL. None can be listed."""
    if url.endswith("/") or ("." not in posixpath.basename(url) and not _is_served(url, spec)):
        for matrix in (f"{url.rstrip('/')}/matrix{suffix}" for suffix in MARKET_SUFFIXES):
            if _is_served(matrix, spec):
                return matrix
    return url


def _is_served(url: str, spec: SourceSpec) -> bool:
    try:
        open_file(url, spec)
    except DataError:
        return False
    return True
