"""10x Genomics' HDF5 matrices: v3, with its features, and v2, with a group for each genome."""

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import Layer, SourceTable
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import check_distinct, check_sparse
from cellfeed_server.sources.formats.anndata.column_checks import OBS, VAR, ColumnChecks
from cellfeed_server.sources.formats.anndata.r_missing import watched
from cellfeed_server.sources.formats.anndata.tables import PathTable
from cellfeed_server.sources.formats.anndata.tree import Node, Opener
from cellfeed_server.sources.matrices.sparse import CsrMatrix

_MATRIX_PARTS = {"data", "indices", "indptr", "shape"}
_GENE_PARTS = {"features", "gene_names", "genes"}
_X = Subject("layer", "X")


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


def read_tenx(opener: Opener, root: Node, options: SourceOptions, findings: Findings) -> tuple[SourceTable, Layer]:
    name = _chosen(root, tenx_groups(root), options.genome)
    group = root[name]
    # Genes by cells in CSC is cells by genes in CSR.
    n_genes, n_cells = group["shape"].values().to_pylist()
    barcodes, (genes, columns) = group.get("barcodes"), _features(group)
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
