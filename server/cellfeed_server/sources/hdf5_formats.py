"""The formats that an HDF5 file may hold: AnnData, 10x Genomics, or a plain table."""

from collections import Counter
from collections.abc import Iterator

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_server.sources.annotated import PathFrame, is_anndata, read_anndata
from cellfeed_server.sources.base import Frame, Layer, Source, Stored
from cellfeed_server.sources.hdf5 import HdfFile
from cellfeed_server.sources.matrices import CsrMatrix
from cellfeed_server.sources.notes import Notes
from cellfeed_server.sources.spec import SourceOptions
from cellfeed_server.sources.tree import Node

_TENX_PARTS = {"barcodes", "data", "indices", "indptr", "shape"}


def open_hdf5(file: HdfFile, options: SourceOptions) -> Source:
    notes = Notes()
    layers: dict[str, Layer] = {}
    obsm: dict[str, Stored] = {}
    with file.open() as root:
        if is_anndata(root):
            kind, (obs, layers, obsm) = "h5ad", read_anndata(file.open, notes)
        elif genomes := [name for name in root.names() if _is_tenx(root.get(name))]:
            kind, (obs, layers["X"]) = "10x", _tenx(file, root, genomes, options)
        elif root.get("X") is not None and file.path.endswith(".h5ad"):
            raise DataError("it has X but not obs and var; it was not written to its end, so write it again")
        else:
            kind, (obs, obsm) = "hdf5 table", _table(file, root, notes)
    return Source(kind, obs, layers, obsm, file.version, file.check, file.meter, notes, file.open)


def _is_tenx(node: Node | None) -> bool:
    return node is not None and set(node.names()) >= _TENX_PARTS


def _tenx(file: HdfFile, root: Node, genomes: list[str], options: SourceOptions) -> tuple[Frame, Layer]:
    name = genomes[0]
    if root[name].get("features") is not None:
        features = root[name]["features"]
        index, known = f"{name}/features/name", {"id": "gene_ids", "feature_type": "feature_types"}
        parts = [part for part in features.names() if part not in ("name", "_all_tag_keys")]
        columns = {known.get(part, part): f"{name}/features/{part}" for part in parts if not features[part].is_group}
    else:
        if options.genome is None and len(genomes) > 1:
            raise DataError(f"it holds several genomes ({some(genomes)}); choose one with the option genome")
        if options.genome is not None and (name := options.genome) not in genomes:
            raise DataError(f"it has no genome {name!r}; {nearest(name, genomes)}")
        index, columns = f"{name}/gene_names", {"gene_ids": f"{name}/genes"}
    group = root[name]
    # Genes by cells in CSC is cells by genes in CSR.
    n_genes, n_cells = group["shape"].values().to_pylist()
    for path, what, wanted in ((f"{name}/barcodes", "barcodes", n_cells), (index, "gene names", n_genes)):
        if root[path].shape != (wanted,):
            raise DataError(
                f"its matrix is {n_cells:,} cells by {n_genes:,} genes but it has {root[path].shape[0]:,} {what}; "
                "the file is inconsistent, so export it again"
            )
    matrix = CsrMatrix(name, (n_cells, n_genes), *(group[part].stored() for part in ("indptr", "indices", "data")))
    return PathFrame(file.open, n_cells, f"{name}/barcodes", {}), Layer(
        matrix, PathFrame(file.open, n_genes, index, columns)
    )


def _arrays(node: Node, depth: int = 0) -> Iterator[Node]:
    for name in node.names():
        child = node.get(name)
        if child is not None and child.is_group and depth < 8:
            yield from _arrays(child, depth + 1)
        elif child is not None and child.shape:
            yield child


def _table(file: HdfFile, root: Node, notes: Notes) -> tuple[Frame, dict[str, Stored]]:
    if root.get("row_attrs") is not None and root.get("col_attrs") is not None:
        raise DataError("it is a loom file, which cellfeed does not read; save it as H5AD")
    arrays = {node.path.lstrip("/"): node for node in _arrays(root)}
    lengths = Counter(node.shape[0] for node in arrays.values()).most_common()
    if not lengths or (len(lengths) > 1 and lengths[0][1] == lengths[1][1]):
        found = some(f"{name}: {node.shape[0]}" for name, node in arrays.items()) or "none"
        raise DataError(f"it is HDF5 but not AnnData, 10x, or a table of datasets of one length (lengths: {found})")
    length = lengths[0][0]
    if odd := [name for name, node in arrays.items() if node.shape[0] != length or node.dtype.names]:
        notes.add(f"left out, being compound or not {length:,} long: {some(odd)}")
    kept = {name: node for name, node in arrays.items() if name not in odd}
    columns = {name: name for name, node in kept.items() if len(node.shape) == 1}
    return PathFrame(file.open, length, None, columns), {
        n: node.stored() for n, node in kept.items() if n not in columns
    }
