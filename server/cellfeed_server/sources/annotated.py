"""AnnData's on-disk layout, of every age, over an HDF5 or Zarr tree."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, short
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import Frame, Layer, Matrix, MemoryFrame, Stored, Values, read_by_slices
from cellfeed_server.sources.csc import CscMatrix
from cellfeed_server.sources.matrices import CsrMatrix, DenseMatrix, Densified
from cellfeed_server.sources.notes import Notes, Subject
from cellfeed_server.sources.tree import Node, Opener


def is_anndata(root: Node) -> bool:
    return root.attr("encoding-type") == "anndata" or {"obs", "var"} <= set(root.names())


def read_anndata(opener: Opener, notes: Notes) -> tuple[Frame, dict[str, Layer], dict[str, Stored]]:
    """The obs, layers and obsm of a tree."""
    with opener() as root:
        if root.get("mod") is not None:
            raise DataError("it is a MuData file, with several modalities; save the one you want as H5AD")
        obs, var = TreeFrame(opener, root["obs"], notes), TreeFrame(opener, root["var"], notes)
        layers = {}
        if (node := root.get("X")) is not None and node.attr("encoding-type") != "null":
            layers["X"] = Layer(_matrix(node), var)
        if (node := root.get("raw/X") or root.get("raw.X")) is not None:
            table = root.get("raw/var") or root.get("raw.var")
            layers["raw"] = Layer(_matrix(node), var if table is None else TreeFrame(opener, table, notes))
        group = root.get("layers")
        for name in group.names() if group is not None else []:
            if name in layers:
                notes.add(f"its layer {name!r} is served as 'layers/{name}', since {name!r} names another matrix")
            layers[f"layers/{name}" if name in layers else name] = Layer(_matrix(root[f"layers/{name}"]), var)
        return obs, layers, _obsm(opener, root.get("obsm"), notes)


def _matrix(node: Node) -> Matrix:
    name = node.path.lstrip("/")
    if not node.is_group:
        return DenseMatrix(name, node.stored())
    encoding = _one(node.attr("encoding-type")) or f"{_one(node.attr('h5sparse_format'))}_matrix"
    if encoding not in ("csr_matrix", "csc_matrix"):
        raise DataError(f"{name} has the unknown encoding {short(node.attr('encoding-type'))}; save it with anndata")
    shape = node.attr("shape") or node.attr("h5sparse_shape")
    indptr, indices, data = (node[part].stored() for part in ("indptr", "indices", "data"))
    return (CsrMatrix if encoding == "csr_matrix" else CscMatrix)(name, shape, indptr, indices, data)


def _obsm(opener: Opener, group: Node | None, notes: Notes) -> dict[str, Stored]:
    if group is None:
        return {}
    if not group.is_group:
        return {name: group.stored(name) for name in group.dtype.names or ()}
    arrays = {}
    for name in group.names():
        try:
            node = group[name]
            if not node.is_group:
                arrays[name] = node.stored()
            elif _one(node.attr("encoding-type")) == "dataframe":
                arrays[name] = _Stacked(TreeFrame(opener, node, notes))
            else:
                arrays[name] = Densified(_matrix(node))
        except DataError as error:
            notes.add(f"obsm {name!r} is left out: {error}")
    return arrays


def _one(value: object) -> object:
    """R writes scalar attributes as arrays of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class TreeFrame(Frame):
    """A data frame: a group of columns or, before anndata 0.7, one compound array."""

    def __init__(self, opener: Opener, node: Node, notes: Notes) -> None:
        self._open, self._path, self._notes = opener, node.path, notes
        self._compound = not node.is_group
        if self._compound:
            if not node.dtype.names or len(node.shape) != 1:
                raise DataError(f"{node.path} is not a table; save the file with anndata")
            self._index, *self.columns = node.dtype.names
            self.length = node.shape[0]
            return
        self._index = str(_one(node.attr("_index")) or "_index")
        order = node.attr("column-order")
        order = [order] if isinstance(order, str) else order
        if order is None:
            order = [name for name in node.names() if name not in (self._index, "__categories")]
        self.columns = [str(name) for name in order]
        index = node[self._index]
        self.length = (index.get("codes") or index["values"] if index.is_group else index).shape[0]

    def read(self, column: str | None, start: int, stop: int) -> Values:
        name = self._index if column is None else column
        with self._open() as root:
            table = root[self._path]
            if not self._compound:
                values = self._element(table[name], table, name, start, stop)
            else:
                values = Values(table.values(start, stop, name))
                if (labels := root.get(f"uns/{name}_categories")) is not None:
                    values = self._categorical(name, values.array, labels)
        if len(values.array) != stop - start:
            raise DataError(f"its column {name!r} is shorter than its {self.length:,} rows; write the file again")
        return values

    def _element(self, node: Node, table: Node, name: str, start: int, stop: int | None) -> Values:
        if not node.is_group:
            values = node.values(start, stop)
            # SeuratDisk writes the labels but leaves out the reference to them.
            labels = node.referent("categories") or table.get(f"__categories/{name}")
            return (
                Values(values)
                if labels is None or labels.path == node.path
                else self._categorical(name, values, labels)
            )
        encoding = _one(node.attr("encoding-type"))
        if encoding == "categorical":
            return self._categorical(name, node["codes"].values(start, stop), node["categories"])
        if encoding in ("nullable-integer", "nullable-boolean", "nullable-string-array"):
            values = node["values"].values(start, stop)
            values = values.cast(pa.bool_()) if encoding == "nullable-boolean" else values
            missing = node["mask"].values(start, stop).cast(pa.bool_())
            return Values(pc.if_else(missing, pa.scalar(None, values.type), values), nullable=True)
        raise DataError(f"its column {name!r} has the unknown encoding {short(encoding)}; save it with anndata")

    def _categorical(self, name: str, codes: pa.Array, labels: Node) -> Values:
        if not pa.types.is_integer(codes.type):
            return Values(codes)
        dictionary = self._element(labels, labels, name, 0, None).array
        numbers = codes.to_numpy()
        missing = (numbers < 0) | (numbers >= len(dictionary))
        note = f"its column {name!r} has category codes out of range; those cells count as missing"
        if (numbers[missing] != -1).any():
            self._notes.add(note, Subject("column" if self._path == "/obs" else "var", name))
        return Values(pa.DictionaryArray.from_arrays(pa.array(numbers, mask=missing), dictionary, safe=False))


class _Stacked(Stored):
    """A data frame of numbers, read as a 2-D array."""

    chunk = 4096

    def __init__(self, frame: Frame) -> None:
        empty = [frame.read(name, 0, 0) for name in frame.columns]
        numbers = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if not empty or not all(any(test(values.array.type) for test in numbers) for values in empty):
            raise DataError("it is a table with columns that are not numbers")
        kinds = [values.array.type.to_pandas_dtype() for values in empty]
        self.dtype = np.result_type(*kinds, *(np.float64 for values in empty if values.nullable))
        self.shape, self._frame = (frame.length, len(frame.columns)), frame

    def read(self, starts: Array, stops: Array) -> Array:
        def get(start: int, stop: int) -> Array:
            kind = pa.from_numpy_dtype(self.dtype)
            columns = [self._frame.read(name, start, stop).array.cast(kind) for name in self._frame.columns]
            return np.column_stack([column.to_numpy(zero_copy_only=False) for column in columns])

        return read_by_slices(get, starts, stops, self.chunk)


class PathFrame(MemoryFrame):
    """A table whose columns are 1-D arrays anywhere in a tree."""

    def __init__(self, opener: Opener, length: int, index: str | None, columns: dict[str, str]) -> None:
        super().__init__(length)
        self._open, self._index, self._paths, self.columns = opener, index, columns, list(columns)

    def read(self, column: str | None, start: int, stop: int) -> Values:
        path = self._index if column is None else self._paths[column]
        if path is None:
            return super().read(None, start, stop)
        with self._open() as root:
            node = root[path]
            if node.shape != (self.length,):
                raise DataError(f"{path} has shape {node.shape}, not {self.length:,} entries; write the file again")
            return Values(node.values(start, stop))
