"""Which Matrix Market files of a pipeline's output are sources. The same cells are often there several times over."""

import posixpath
import re

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.unrecognised import Unserved
from cellfeed_server.sources.discovery.vendors import passed_over
from cellfeed_server.sources.formats.matrix_market.names import MARKET_SUFFIXES, genome_folder, is_matrix_market
from cellfeed_server.sources.storage.opening import open_file

_RAW = re.compile(r"(?<![a-z])(raw|unfiltered)(?![a-z])")
_IN_ITS_FOLDER = re.compile(r"(?:(?<=_matrix)|(?<=_matrices)|(?<=_mex))(/[^/]+)?/matrix\.mtx(\.gz)?$")
_SOLO_COUNTS = ("Gene", "GeneFull", "GeneFull_Ex50pAS", "GeneFull_ExonOverIntron", "Velocyto", "Transcript3p", "SJ")
_SOLO = re.compile(rf"(.*/|)({'|'.join(_SOLO_COUNTS)})/(filtered|raw)/([^/]+)$")


def markets_passed_over(found: list[str], matched: set[str]) -> dict[str, str]:
    """As `vendors.passed_over`, for the Matrix Market files among what was found."""
    paths = [path for path in found if is_matrix_market(path)]
    if not paths:
        return {}
    as_hdf5 = {path: _as_hdf5(path) for path in paths}
    hdf5 = [path for path in found if path.endswith(".h5")]
    of_hdf5 = passed_over([*as_hdf5.values(), *hdf5], {as_hdf5[path] for path in matched if path in as_hdf5})
    of_hdf5 |= dict.fromkeys(hdf5, "the same cells in another format")
    known, solo = set(paths), _other_solo_counts(paths)
    reasons = {path: of_hdf5.get(as_hdf5[path]) or _superseded(path, known) or solo.get(path) for path in paths}
    return {path: reason for path, reason in reasons.items() if reason}


def _as_hdf5(path: str) -> str:
    """The name under which Cell Ranger writes the same matrix in HDF5."""
    return _IN_ITS_FOLDER.sub(lambda match: f"{(match[1] or '').replace('/', '_')}.h5", path)


def _superseded(path: str, known: set[str]) -> str | None:
    plain = path.removesuffix(".gz")
    if plain != path and plain in known:
        return "the same matrix again, gzipped"
    for match in _RAW.finditer(plain):
        filtered = f"{plain[: match.start()]}filtered{plain[match.end() :]}"
        if filtered in known or f"{filtered}.gz" in known:
            return "raw counts beside the filtered matrix"
    return None


def _other_solo_counts(paths: list[str]) -> dict[str, str]:
    """STARsolo counts one run in several ways."""
    runs: dict[str, list[tuple[int, bool, bool, str]]] = {}
    for path in paths:
        if match := _SOLO.match(path):
            rank = _SOLO_COUNTS.index(match[2]), match[3] == "raw", not match[4].startswith(("matrix.", "spliced."))
            runs.setdefault(match[1], []).append((*rank, path))
    return {other[-1]: "the same cells, counted another way" for run in runs.values() for other in sorted(run)[1:]}


def markets_of_other_genomes(paths: list[str], spec: SourceSpec) -> tuple[set[str], list[Unserved]]:
    """Where Cell Ranger wrote a folder for each genome: those that `genome` leaves out, and where it chooses none."""
    outputs: dict[str, dict[str, str]] = {}
    for path in filter(is_matrix_market, paths):
        if match := genome_folder(path):
            outputs.setdefault(path[: match.start("genome") - 1], {})[match["genome"]] = path
    others, unchosen = set[str](), []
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
