"""AnnData's on-disk layouts, up to anndata 0.14's, over an HDF5 or Zarr tree."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from cellfeed_proto.errors import DataError, one_line, short, some
from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_server.sources.base import Layer, Matrix, SourceTable, Stored
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import OBS, VAR, check_dense, check_sparse
from cellfeed_server.sources.formats.anndata.r_missing import watched
from cellfeed_server.sources.formats.anndata.tables import Stacked, TreeTable
from cellfeed_server.sources.formats.anndata.tree import Node, Opener, encoding_of, members, scalar
from cellfeed_server.sources.matrices.dense import DenseMatrix
from cellfeed_server.sources.matrices.row_copy import CscMatrix
from cellfeed_server.sources.matrices.sparse import CsrMatrix, Densified

_UNREADABLE = (DataError, ValueError, TypeError, KeyError)  # The others are Zarr's, for unreadable metadata.


def is_anndata(group: Node) -> bool:
    """MuData counts."""
    if scalar(group, "encoding-type") == "anndata" or {"obs", "var"} <= set(group.names()):
        return True
    modalities = group.get("mod")
    return modalities is not None and any(is_anndata(modalities[name]) for name in modalities.names())


def said_log_base(top: Node) -> float:
    """From the mark that scanpy's `log1p` leaves in an AnnData; 0 if it has none."""
    with suppress(*_UNREADABLE):
        if (mark := top.get("uns/log1p")) is not None:
            return _stated_base(mark) or math.e
    return 0.0


def _stated_base(mark: Node) -> float | None:
    with suppress(*_UNREADABLE):
        if mark.is_group and (base := mark.get("base")) is not None and encoding_of(base) != "null":
            number = float(np.ravel(base.part(()))[0])
            return number if number > 1 else None
    return None


def read_anndata(
    opener: Opener, path: str, findings: Findings
) -> tuple[SourceTable, dict[str, Layer], dict[str, Stored]]:
    """The obs, layers and obsm of the group at `path` in a tree."""
    with opener() as root:
        top = root[path] if path else root
        if (modalities := top.get("mod")) is not None:
            raise DataError(
                f"it is MuData itself, with the modalities {some(modalities.names())}; "
                "add its /mod/NAME to the path to serve it"
            )
        encoding_of(top)
        obs = TreeTable(opener, top["obs"], findings, OBS)
        var = TreeTable(opener, top["var"], findings, VAR)
        return obs, _layers(opener, top, obs.length, var, findings), read_obsm(opener, top, findings)


@contextmanager
def _optional(what: str, findings: Findings, subject: Subject | None) -> Iterator[None]:
    """A fault in the block costs only the element that it opens."""
    try:
        yield
    except _UNREADABLE as error:
        cause = f"{what} is left out: {error if isinstance(error, DataError) else one_line(error)}"
        findings.add(Finding("left_out", cause, subject=subject))


def _layers(opener: Opener, top: Node, n_cells: int, var: SourceTable, findings: Findings) -> dict[str, Layer]:
    def layer(name: str, node: Node, genes: SourceTable) -> Layer:
        matrix = _matrix(node, findings, Subject("layer", name))
        if matrix.shape != (n_cells, genes.length):
            raise DataError(
                f"its {name} is {matrix.shape[0]:,} by {matrix.shape[1]:,} but it lists {n_cells:,} cells and "
                f"{genes.length:,} genes; it is inconsistent, so write it again"
            )
        return Layer(matrix, genes)

    layers = {}
    if (node := top.get("X")) is not None and encoding_of(node) != "null":
        layers["X"] = layer("X", node, var)
    with _optional("its raw", findings, Subject("layer", "raw")):
        if (node := top.get("raw/X") or top.get("raw.X")) is not None:
            encoding_of(top.get("raw") or node)
            table = top.get("raw/var") or top.get("raw.var")
            layers["raw"] = layer("raw", node, var if table is None else TreeTable(opener, table, findings, VAR))
    with _optional("every other layer", findings, Subject("layer")):
        group = top.get("layers")
        for stored, key in members(group).items() if group is not None else ():
            name = f"layers/{stored}" if stored in layers else stored
            if name != stored:
                cause = f"its layer {stored!r} is served as {name!r}, since {stored!r} names another matrix"
                findings.add(Finding("read_as", cause))
            with _optional(f"its layer {name!r}", findings, Subject("layer", name)):
                layers[name] = layer(name, top[f"layers/{key}"], var)
    return layers


def _matrix(node: Node, findings: Findings, subject: Subject) -> Matrix:
    name = node.path.lstrip("/")
    encoding = encoding_of(node)
    if not node.is_group:
        return DenseMatrix(name, dense_array(node, findings, subject))
    kind = encoding or f"{scalar(node, 'h5sparse_format')}_matrix"
    if kind not in ("csr_matrix", "csc_matrix"):
        raise DataError(f"{name} has the unknown encoding {short(encoding)} for a matrix; save it with anndata")
    shape = node.attr("shape") or node.attr("h5sparse_shape")
    arrays = node["indptr"].stored(), node["indices"].stored(), watched(node["data"], findings, subject)
    matrix = CsrMatrix(name, shape, *arrays) if kind == "csr_matrix" else CscMatrix(name, shape, *arrays)
    check_sparse(node, matrix.shape, kind == "csr_matrix", findings, subject)
    return matrix


def read_obsm(opener: Opener, top: Node, findings: Findings) -> dict[str, Stored]:
    arrays: dict[str, Stored] = {}
    with _optional("all of obsm", findings, Subject("obsm")):
        group = top.get("obsm")
        if group is None:
            return {}
        if not group.is_group:
            return {name: group.stored(name) for name in group.dtype.names or ()}
        for name, key in members(group).items():
            with _optional(f"obsm {name!r}", findings, Subject("obsm", name)):
                arrays[name] = _array(opener, group[key], findings, Subject("obsm", name))
    return arrays


def stored_graphs(opener: Opener, top: Node) -> dict[str, Callable[[], Matrix]]:
    """As `Source.graphs`."""
    with suppress(*_UNREADABLE):
        if (group := top.get("obsp")) is not None and group.is_group:
            return {name: partial(_graph, opener, f"{group.path}/{key}") for name, key in members(group).items()}
    return {}


def _graph(opener: Opener, path: str) -> Matrix:
    findings = Findings()
    with opener() as root:
        matrix = _matrix(root[path.lstrip("/")], findings, CELLS)
    if refusal := next((finding for finding in findings if finding.is_refusal), None):
        raise DataError(str(refusal))
    return matrix


def _array(opener: Opener, node: Node, findings: Findings, subject: Subject) -> Stored:
    if encoding_of(node) == "dataframe":
        return Stacked(TreeTable(opener, node, findings, subject))
    return Densified(_matrix(node, findings, subject)) if node.is_group else dense_array(node, findings, subject)


def dense_array(node: Node, findings: Findings, subject: Subject, by_cell: bool = True) -> Stored:
    """A matrix or obsm, checked for gaps now and for R's NA as it is read. `by_cell` is as in `check_dense`."""
    array = watched(node, findings, subject)
    check_dense(node, findings, subject, by_cell)
    return array
