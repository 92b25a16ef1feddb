"""The formats that an HDF5 file may hold: AnnData, 10x Genomics, loom, or a plain table."""

from collections import Counter
from collections.abc import Iterator

from cellfeed_proto.errors import DataError, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import Layer, Source, SourceTable, Stored
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.column_checks import OBS, ColumnChecks
from cellfeed_server.sources.formats.anndata.groups import only_anndata
from cellfeed_server.sources.formats.anndata.layout import dense_array, is_anndata, read_anndata, says_logs
from cellfeed_server.sources.formats.anndata.mudata import is_mudata, read_mudata
from cellfeed_server.sources.formats.anndata.tables import PathTable
from cellfeed_server.sources.formats.anndata.tree import Node
from cellfeed_server.sources.formats.hdf5.file import HdfFile
from cellfeed_server.sources.formats.hdf5.loom import is_loom, read_loom
from cellfeed_server.sources.formats.hdf5.tenx import read_tenx, tenx_groups

_MOLECULES = "Cell Ranger's molecule_info, whose rows are molecules and not cells; serve the filtered matrix"
_SEURAT = "an h5Seurat file, which cellfeed does not read; convert it to H5AD with SeuratDisk's Convert"
# Formats that could pass for a table, by the names at their root.
_NOT_TABLES = (
    ({"assays", "cell.names"}, _SEURAT),
    ({"assays", "meta.data"}, _SEURAT),
    ({"assays", "active.ident"}, _SEURAT),
    ({"barcode_idx", "feature_idx", "count"}, _MOLECULES),
    ({"barcode", "gene", "umi", "reads"}, _MOLECULES),
    ({"feature_slices"}, "Space Ranger's feature_slice, which holds images of genes; serve a filtered matrix"),
    ({"Fragments", "Metadata"}, "an ArchR Arrow file, which cellfeed does not read; save its matrix as H5AD"),
    ({"bins", "pixels", "indexes"}, "a cooler file of contacts, not of cells; check the path"),
)
# The arrays of a sparse matrix, as SciPy, R, MATLAB and BPCells name them.
_SPARSE_PARTS = ({"data", "indices", "indptr"}, {"i", "p", "x"}, {"data", "ir", "jc"}, {"idxptr", "shape"})


def open_hdf5(file: HdfFile, group: str, options: SourceOptions) -> Source:
    """`group` is the part of the source's path that lies inside the file."""
    findings = Findings()
    layers: dict[str, Layer] = {}
    obsm: dict[str, Stored] = {}
    logs = False
    with file.open() as root:
        if not group and not is_anndata(root) and tenx_groups(root):
            kind, (obs, layers["X"]) = "10x", read_tenx(file.open, root, options, findings)
        elif (path := _anndata_path(file, root, group)) is not None:
            if is_mudata(top := root[path] if path else root):
                return Source(
                    "h5mu", version=file.version, check=file.check, meter=file.meter, findings=findings,
                    session=file.open, files=file, **read_mudata(file.open, top, options, findings)._asdict(),
                )  # fmt: skip
            kind, (obs, layers, obsm) = "h5ad", read_anndata(file.open, path, findings)
            logs = says_logs(top)
        elif is_loom(root):
            kind, (obs, layers, obsm) = "loom", read_loom(file.open, root, findings)
        elif root.get("X") is not None and file.path.endswith(".h5ad"):
            raise DataError("it has X but not obs and var; it was not written to its end, so write it again")
        else:
            kind, (obs, obsm) = "hdf5 table", _table(file, root, findings)
    source = Source(kind, obs, layers, obsm, file.version, file.check, file.meter, findings, file.open, files=file)
    source.said_to_be_logs = logs
    return source


def _anndata_path(file: HdfFile, root: Node, group: str) -> str | None:
    path = only_anndata(file.path, group, lambda path: node.names() if (node := root.get(path)) else [])
    if (node := root.get(path)) is not None and is_anndata(node):
        return path
    if group:
        raise DataError(f"the file has no AnnData group {group!r}; give the file's own path to see what it holds")
    return None


def _arrays(node: Node, depth: int = 0) -> Iterator[Node]:
    for name in node.names():
        child = node.get(name)
        if child is not None and child.is_group and depth < 8:
            yield from _arrays(child, depth + 1)
        elif child is not None and child.shape:
            yield child


def _refuse_other_formats(top: set[str], arrays: dict[str, Node]) -> None:
    for names, what in _NOT_TABLES:
        if names <= top:
            raise DataError(f"it is {what}")
    groups: dict[str, dict[str, Node]] = {}
    for path, node in arrays.items():
        group, _, name = path.rpartition("/")
        groups.setdefault(group, {})[name] = node
    for group, nodes in groups.items():
        if _is_sparse(nodes):
            raise DataError(f"it holds a sparse matrix (in /{group}) but is not AnnData or 10x; save it as H5AD")


def _is_sparse(arrays: dict[str, Node]) -> bool:
    # A table's columns may have such names too, but they are of one length.
    found = (parts for parts in _SPARSE_PARTS if parts <= set(arrays))
    return any("indptr" in parts or len({arrays[name].shape for name in parts}) > 1 for parts in found)


def _table(file: HdfFile, root: Node, findings: Findings) -> tuple[SourceTable, dict[str, Stored]]:
    arrays = {node.path.lstrip("/"): node for node in _arrays(root)}
    _refuse_other_formats(set(root.names()), arrays)
    lengths = Counter(node.shape[0] for node in arrays.values()).most_common()
    if not lengths or (len(lengths) > 1 and lengths[0][1] == lengths[1][1]):
        found = some(f"{name}: {node.shape[0]}" for name, node in arrays.items()) or "none"
        raise DataError(f"it is HDF5 but not AnnData, 10x, or a table of datasets of one length (lengths: {found})")
    length = lengths[0][0]
    if odd := [name for name, node in arrays.items() if node.shape[0] != length or node.dtype.names]:
        cause = f"left out, being compound or not {length:,} long: {some(odd)}"
        findings.add(Finding("left_out", cause))
    kept = {name: node for name, node in arrays.items() if name not in odd}
    columns = {name: name for name, node in kept.items() if len(node.shape) == 1}
    obsm = {
        name: dense_array(node, findings, Subject("obsm", name)) for name, node in kept.items() if name not in columns
    }
    return PathTable(file.open, length, None, columns, ColumnChecks(findings, OBS)), obsm
