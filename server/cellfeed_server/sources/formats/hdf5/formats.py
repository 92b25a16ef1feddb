"""The formats that an HDF5 file may hold: AnnData, 10x Genomics, loom, or a plain table."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import Layer, Source, SourceTable, Stored
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import OBS, VAR, ColumnChecks, check_distinct, check_sparse
from cellfeed_server.sources.formats.anndata.layout import (
    dense_array,
    is_anndata,
    read_anndata,
    said_log_base,
    stored_graphs,
)
from cellfeed_server.sources.formats.anndata.mudata import is_mudata, read_mudata
from cellfeed_server.sources.formats.anndata.r_missing import watched
from cellfeed_server.sources.formats.anndata.tables import PathTable
from cellfeed_server.sources.formats.anndata.tree import Node, Opener, only_anndata
from cellfeed_server.sources.formats.hdf5.file import HdfFile
from cellfeed_server.sources.formats.hdf5.loom import is_loom, read_loom
from cellfeed_server.sources.matrices.sparse import CsrMatrix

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
_MATRIX_PARTS = {"data", "indices", "indptr", "shape"}
_GENE_PARTS = {"features", "gene_names", "genes"}
_X = Subject("layer", "X")


def open_hdf5(file: HdfFile, group: str, options: SourceOptions) -> Source:
    """`group` is the part of the source's path that lies inside the file."""
    findings = Findings()
    source = partial(
        Source,
        version=file.version,
        check=file.check,
        meter=file.meter,
        findings=findings,
        session=file.open,
        files=file.files,
    )
    with file.open() as root:
        if not group and not is_anndata(root) and tenx_groups(root):
            obs, layer = _read_tenx(file.open, root, options, findings)
            return source("10x", obs, {"X": layer}, {})
        if (path := _anndata_path(file, root, group)) is not None:
            top = root[path] if path else root
            if is_mudata(top):
                return source("h5mu", **read_mudata(file.open, top, options, findings)._asdict())
            parts = read_anndata(file.open, path, findings)
            return source("h5ad", *parts, said_log_base=said_log_base(top), graphs=stored_graphs(file.open, top))
        if is_loom(root):
            return source("loom", *read_loom(file.open, root, findings))
        if root.get("X") is not None and file.path.endswith(".h5ad"):
            raise DataError("it has X but not obs and var; it was not written to its end, so write it again")
        obs, obsm = _table(file, root, findings)
        return source("hdf5 table", obs, {}, obsm)


def _anndata_path(file: HdfFile, root: Node, group: str) -> str | None:
    path = only_anndata(file.path, group, lambda path: node.names() if (node := root.get(path)) else [])
    if (node := root.get(path)) is not None and is_anndata(node):
        return path
    if group:
        raise DataError(f"the file has no AnnData group {group!r}; give the file's own path to see what it holds")
    return None


def tenx_groups(root: Node) -> list[str]:
    """The names of a file's 10x matrices. One without barcodes counts only where nothing suggests another format."""
    parts = {name: set(node.names()) for name in root.names() if (node := root.get(name)) is not None}
    matrices = [name for name in parts if parts[name] >= _MATRIX_PARTS]
    if named := [name for name in matrices if "barcodes" in parts[name]]:
        return named
    if with_genes := [name for name in matrices if parts[name] & _GENE_PARTS]:
        return with_genes
    return matrices if all(parts[name] == _MATRIX_PARTS and _is_by_columns(root[name]) for name in parts) else []


def _is_by_columns(group: Node) -> bool:
    """Whether the sizes alone show a matrix to be compressed along its second axis, as 10x's are."""
    shape = group["shape"].values().to_pylist()
    return len(shape) == 2 and shape[0] != shape[1] and group["indptr"].shape == (shape[1] + 1,)


def _read_tenx(opener: Opener, root: Node, options: SourceOptions, findings: Findings) -> tuple[SourceTable, Layer]:
    """Version 3 has a group of features, and version 2 a group for each genome."""
    name = _chosen(root, tenx_groups(root), options.genome)
    group = root[name]
    # Genes by cells in CSC is cells by genes in CSR.
    n_genes, n_cells = group["shape"].values().to_pylist()
    barcodes = group.get("barcodes")
    genes, columns = _features(group)
    for names, what, wanted in ((barcodes, "barcodes", n_cells), (genes, "gene names", n_genes)):
        if names is None:
            cause = f"it has no {what}, so numbers stand for them"
            findings.add(Finding("read_as", cause))
        elif names.shape != (wanted,):
            raise DataError(
                f"its matrix is {n_cells:,} cells by {n_genes:,} genes but it has {names.shape[0]:,} {what}; "
                "the file is inconsistent, so export it again"
            )
        else:
            check_distinct(names)
    arrays = group["indptr"].stored(), group["indices"].stored(), watched(group["data"], findings, _X)
    matrix = CsrMatrix(name, (n_cells, n_genes), *arrays)
    check_sparse(group, matrix.shape, True, findings, _X)
    obs = PathTable(opener, n_cells, barcodes.path if barcodes else None, {}, ColumnChecks(findings, OBS))
    var = PathTable(opener, n_genes, genes.path if genes else None, columns, ColumnChecks(findings, VAR))
    return obs, Layer(matrix, var)


def _chosen(root: Node, genomes: list[str], wanted: str | None) -> str:
    if root[genomes[0]].get("features") is not None:
        return genomes[0]
    if wanted is None and len(genomes) > 1:
        raise DataError(f"it holds several genomes ({some(genomes)}); choose one with the option genome")
    if wanted is not None and wanted not in genomes:
        raise DataError(f"it has no genome {wanted!r}; {nearest(wanted, genomes)}")
    return wanted or genomes[0]


def _features(group: Node) -> tuple[Node | None, dict[str, str]]:
    """The genes' names, and the path of each of their other columns."""
    if (features := group.get("features")) is None:
        ids = group.get("genes")
        return group.get("gene_names") or ids, {"gene_ids": ids.path} if ids else {}
    known = {"id": "gene_ids", "feature_type": "feature_types"}
    parts = {part: features[part] for part in features.names() if part not in ("name", "_all_tag_keys")}
    return features["name"], {known.get(part, part): node.path for part, node in parts.items() if not node.is_group}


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
