"""A Parquet file's two columns of lists, as a matrix."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import CsrRows, Matrix, offsets_of
from cellfeed_server.sources.formats.parquet.cells import to_csr
from cellfeed_server.sources.formats.parquet.file import RowGroups, wrong_row_count
from cellfeed_server.sources.formats.parquet.genes import GeneTable
from cellfeed_server.sources.formats.parquet.layouts import CellColumns

_BATCH_ENTRIES = 1 << 18  # Decoded at a time: few enough to stay in the processor's cache.
# A row group with more cannot be one page, and so would be decoded again for each.
_MOST_GROUP_ENTRIES, _MOST_GROUP_ROWS = 8_000_000, 1 << 16
_PASS_BUFFER, _SAMPLE_BUFFER = 8 << 20, 128 << 10  # Bytes of a column that are fetched at a time.


class ListMatrix(Matrix):
    fast = True

    def __init__(self, file: RowGroups, columns: CellColumns, genes: GeneTable) -> None:
        self._file, self._columns, self._genes = file, columns, genes
        chunks, sizes = file.chunks(columns.genes), np.diff(file.starts)
        self._entries, sizes = np.array([chunk.num_values for chunk in chunks], np.int64), sizes[sizes > 0]
        self.shape = file.n_rows, genes.length
        self.dtype = np.dtype(file.schema().field(columns.values).type.value_type.to_pandas_dtype())
        # An empty list counts as one entry, so this is near enough for estimates.
        self.stored = max(0, int(self._entries.sum()) - file.n_rows * (columns.marker is not None))
        self.aligned = bool((sizes[:-1] == sizes[:1]).all() and (sizes[-1:] <= sizes[:1]).all())
        self.chunk_rows = float(sizes.max(initial=1) if self.aligned else max(1, sizes @ sizes / max(file.n_rows, 1)))
        self.whole_pass = bool((self._entries > _MOST_GROUP_ENTRIES).any() or (sizes > _MOST_GROUP_ROWS).any())
        codec = chunks[0].compression.lower() if chunks else "empty"
        self.storage = f"lists, {codec}, row groups of up to {sizes.max(initial=0):,} cells"

    def read(self, rows: Array) -> CsrRows:
        return _joined(list(self.read_in_parts(rows)))

    def read_in_parts(self, rows: Array) -> Iterator[CsrRows]:
        return self._blocks(rows, _PASS_BUFFER if self.whole_pass else 0)

    def bands(self) -> Iterator[CsrRows]:
        """Nothing is read ahead: each read of the file checks its version."""
        return self._blocks(np.arange(self.shape[0]), _PASS_BUFFER)

    def sample(self, rows: Array) -> CsrRows:
        """The first rows stand in, since any other is reached only by decoding all before it in its group."""
        return _joined(list(self._blocks(np.arange(len(rows)), _SAMPLE_BUFFER)))

    def _blocks(self, rows: Array, buffer: int) -> Iterator[CsrRows]:
        """The rows, a few at a time. With no `buffer`, their groups are fetched whole and at once."""
        starts, names = self._file.starts, [self._columns.genes, self._columns.values]
        groups = self._file.groups_of(rows)
        sizes = starts[groups + 1] - starts[groups]
        # Each row's place among those of the groups that are read.
        group = np.searchsorted(starts[groups], rows, "right") - 1
        places = rows - starts[groups][group] + offsets_of(sizes)[group]
        step = int(min(places[-1] + 1, _BATCH_ENTRIES / (self._entries[groups] / sizes).max(initial=1) + 1))
        first = 0
        for batch in self._file.batches(names, groups, step, buffer):
            low, high = np.searchsorted(places, [first, first + len(batch)]).tolist()
            if low < high:
                wanted = batch if high - low == len(batch) else batch.take(pa.array(places[low:high] - first))
                yield to_csr(wanted, rows[low:high], self._columns, self._genes)
            if high == len(rows):
                return
            first += len(batch)
        raise wrong_row_count()


def _joined(blocks: list[CsrRows]) -> CsrRows:
    if len(blocks) == 1:
        return blocks[0]
    indptrs, indices, values = zip(*blocks, strict=True)
    lengths = np.concatenate([np.diff(indptr) for indptr in indptrs])
    return CsrRows(offsets_of(lengths), np.concatenate(indices), np.concatenate(values))
