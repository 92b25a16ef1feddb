"""Loom files, versions 2 and 3: dense matrices of genes by cells, with arrays that describe each axis."""

import html
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import CsrRows, Layer, MemoryTable, SourceTable, Stored, Values
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import OBS, VAR, ColumnChecks
from cellfeed_server.sources.formats.anndata.layout import dense_array
from cellfeed_server.sources.formats.anndata.r_missing import read_column
from cellfeed_server.sources.formats.anndata.tree import Node, Opener, to_arrow
from cellfeed_server.sources.formats.hdf5.file import HdfNode
from cellfeed_server.sources.matrices.dense import DenseMatrix
from cellfeed_server.sources.matrices.row_copy import CopiedByRow, LooseEntries
from cellfeed_server.sources.matrices.sparse import check_shape, from_entries, numeric

# The format fixes no names. These are loompy's and velocyto's, then those of anndata and other writers.
_CELL_NAMES = ("CellID", "obs_names", "cell_names", "CellName", "cell_id", "Barcode", "barcode")
_GENE_NAMES = ("Gene", "var_names", "gene_names", "GeneName", "gene_name", "Accession", "ensembl_ids", "ensembl_id")
# Failing those, anndata keeps a named index under its own name. These are what people call one, the likeliest first.
_CELL_WORDS = ("_?index|obs.?names?", "(cell.?)?barcodes?", "cell.?(id|name)s?")
_GENE_WORDS = (
    "_?index|var.?names?",
    "((gene|feature).?)?symbols?",
    "(gene|feature).?(short.?)?names?|genes?|features?",
    "(ensembl.?)?(gene|feature).?ids?",
)
_ENTITY = r"&#?\w+;"
# Of each column of chunks that holds sampled cells.
_SAMPLED_BANDS = 16
_SAMPLED_BYTES = 4 << 20


def is_loom(root: Node) -> bool:
    return {"row_attrs", "col_attrs"} <= set(root.names())


def read_loom(
    opener: Opener, root: Node, findings: Findings
) -> tuple[SourceTable, dict[str, Layer], dict[str, Stored]]:
    """The obs, layers and obsm."""
    matrix = _LoomMatrix(root["matrix"], findings, "X")
    n_cells, n_genes = matrix.shape
    of_cells = _attributes(root["col_attrs"], n_cells, "cells", findings)
    of_genes = _attributes(root["row_attrs"], n_genes, "genes", findings)
    cell_names = _name_column(of_cells, _CELL_NAMES, _CELL_WORDS, "cells", findings)
    gene_names = _name_column(of_genes, _GENE_NAMES, _GENE_WORDS, "genes", findings)
    obs = _LoomTable(opener, n_cells, of_cells, cell_names, ColumnChecks(findings, OBS))
    var = _LoomTable(opener, n_genes, of_genes, gene_names, ColumnChecks(findings, VAR))
    obsm = {
        name: dense_array(node, findings, Subject("obsm", name))
        for name, node in of_cells.items()
        if not _is_column(node)
    }
    layers = {name: Layer(other, var) for name, other in _other_layers(root, matrix.shape, findings)}
    return obs, {"X": Layer(matrix, var), **layers}, obsm


def _other_layers(root: Node, shape: tuple[int, int], findings: Findings) -> Iterator[tuple[str, "_LoomMatrix"]]:
    group = root.get("layers")
    for stored in group.names() if group is not None else ():
        name = "layers/X" if stored == "X" else stored
        try:
            matrix = _LoomMatrix(root[f"layers/{stored}"], findings, name)
            if matrix.shape != shape:
                raise DataError(f"it is {matrix.shape[0]:,} by {matrix.shape[1]:,}, unlike the main matrix")
        except DataError as error:
            findings.add(
                Finding("left_out", f"its layer {name!r} is left out: {error}", subject=Subject("layer", name))
            )
        else:
            yield name, matrix


def _attributes(group: Node, length: int, what: str, findings: Findings) -> dict[str, Node]:
    nodes = {name: group[name] for name in group.names()}
    if odd := [name for name, node in nodes.items() if not node.shape or node.dtype.names]:
        cause = f"left out of {group.path.lstrip('/')}, being no plain array: {some(odd)}"
        findings.add(Finding("left_out", cause))
    nodes = {name: node for name, node in nodes.items() if name not in odd}
    for node in nodes.values():
        if node.shape[0] != length:
            raise DataError(
                f"its matrix has {length:,} {what} but {node.path.lstrip('/')} has {node.shape[0]:,} entries; "
                "it is inconsistent, so write it again"
            )
    return nodes


def _is_column(node: Node) -> bool:
    return node.shape[1:] in ((), (1,))


def _name_column(
    nodes: dict[str, Node], usual: tuple[str, ...], words: tuple[str, ...], what: str, findings: Findings
) -> str | None:
    columns = [name for name, node in nodes.items() if _is_column(node)]
    texts = [name for name in columns if nodes[name].dtype.kind in "OSU"]
    likely = [name for name in usual if name in columns]
    likely += [name for word in words for name in texts if re.fullmatch(word, name, re.IGNORECASE)]
    name = likely[0] if likely else None
    if name is None:
        cause = f"its {what} have no {usual[0]}, so numbers stand for their names"
        findings.add(Finding("read_as", cause))
    elif name not in usual:
        findings.add(Finding("read_as", f"its {what} are named by {name!r}"))
    return name


class _LoomTable(MemoryTable):
    def __init__(
        self, opener: Opener, length: int, nodes: dict[str, Node], index: str | None, checks: ColumnChecks
    ) -> None:
        super().__init__(length)
        self._open = opener
        self._index = index
        self._checks = checks
        if index is not None:
            checks.look_for_gaps(None, nodes[index])
        self._paths = {name: node.path for name, node in nodes.items() if _is_column(node)}
        self.columns = list(self._paths)

    def read(self, column: str | None, start: int, stop: int) -> Values:
        name = self._index if column is None else column
        if name is None:
            return super().read(None, start, stop)
        with self._open() as root:
            node = root[self._paths[name]]
            assert isinstance(node, HdfNode)
            self._checks.look_for_gaps(column, node)
            if len(node.shape) > 1:
                values = Values(to_arrow(node.part((slice(start, stop), 0))))
            else:
                values = Values(node.values(start, stop)) if column is None else read_column(node, start, stop)
        return values._replace(array=_unescaped(values.array)) if node.dtype.kind == "S" else values


def _unescaped(texts: pa.Array) -> pa.Array:
    """Version 2 stores ASCII of a fixed width, with XML entities for other characters."""
    escaped = pc.match_substring_regex(texts, _ENTITY).fill_null(False)
    if not pc.any(escaped).as_py():
        return texts
    found = texts.filter(escaped).dictionary_encode()
    plain = pa.array([html.unescape(text) for text in found.dictionary.to_pylist()], texts.type)
    return pc.replace_with_mask(texts, escaped, plain.take(found.indices))


class _LoomMatrix(CopiedByRow):
    def __init__(self, node: Node, findings: Findings, layer: str) -> None:
        name = node.path.lstrip("/")
        super().__init__(check_shape(name, node.shape[::-1]), numeric(node.dtype, name))
        array = dense_array(node, findings, Subject("layer", layer), by_cell=False)
        self._array = array
        self._by_gene = DenseMatrix(name, array)
        self.decode_bytes = array.decode_bytes
        self.fast = array.fast
        self.storage = f"genes by cells (transposed at first use), {array.storage}"
        self._chunk_cells = array.chunk_columns or self.shape[0]
        self.sampled_share = sum(stop - start for start, stop in self._sampled_bands()) / max(self.shape[1], 1)

    def _sampled_bands(self) -> list[tuple[int, int]]:
        """The starts and stops of some chunks' genes, from all over the matrix."""
        height = self._array.chunk
        n_genes = self.shape[1]
        chunk_bytes = max(1, height * self._chunk_cells * self.dtype.itemsize)
        wanted = min(max(_SAMPLED_BYTES // chunk_bytes, 1), _SAMPLED_BANDS)
        starts = np.unique(np.arange(1, 2 * wanted, 2) * n_genes // (2 * wanted) // height) * height
        return [(start, min(start + height, n_genes)) for start in starts.tolist()]

    def sample(self, rows: Array) -> CsrRows:
        """Only some genes of each row, since all of them may take every chunk."""
        parts = []
        width = self._chunk_cells
        for start, stop in self._sampled_bands():
            for first in np.unique(rows // width * width).tolist():
                low, high = np.searchsorted(rows, [first, first + width])
                for gene, values in self._chunk(start, stop, first):
                    wanted = values[:, rows[low:high] - first]
                    genes, cells = np.nonzero(wanted)
                    parts.append((cells + low, (genes + gene).astype(np.int32), wanted[genes, cells]))
        return from_entries(len(rows), *map(np.concatenate, zip(*parts, strict=True)))

    def _chunk(self, start: int, stop: int, first: int) -> Iterator[tuple[int, Array]]:
        """A chunk in parts, each with its first gene."""
        if self._array.chunk_columns:
            yield start, self._array.box(start, stop, first, min(first + self._chunk_cells, self.shape[0]))
        else:
            yield from ((tile.row, tile.values) for tile in self._array.tiles(start, stop))

    def entries(self) -> Iterator[LooseEntries]:
        tiles = self._by_gene.sparse_tiles(np.arange(self.shape[1])) if self.shape[1] else ()
        for gene, counts, cells, values in tiles:
            genes = np.repeat(np.arange(gene, gene + len(counts), dtype=np.int32), counts)
            yield LooseEntries(cells.astype(np.int64), genes, values)
