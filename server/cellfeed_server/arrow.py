"""Small operations on Arrow arrays of names and labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.sheets import as_numbers


def as_text(values: pa.Array) -> pa.Array:
    """Any column as large strings, with NaN as missing."""
    if pa.types.is_dictionary(values.type):
        return as_text(values.dictionary).take(values.indices)
    if pa.types.is_floating(values.type):
        values = pa.array(values.to_numpy(zero_copy_only=False), from_pandas=True)
        values = values.cast(pa.float32()) if values.type == pa.float16() else values
    if pa.types.is_boolean(values.type):
        values = pc.if_else(values, "True", "False")
    return values.cast(pa.large_string())


def spelled_as_numbers(texts: pa.Array) -> pa.Array:
    """If all are numbers, each as `as_text` would spell it, so that 1.0 is 1."""
    return texts if (numbers := as_numbers(texts)) is None else as_text(numbers)


def text_digest(values: pa.Array) -> str:
    values = as_text(values).fill_null("\0")
    if not len(values):
        return digest("")
    offsets = np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)
    return digest(offsets - offsets[0], np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]])


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def places(names: pa.Array, among: pa.Array) -> Array:
    """Each name's first place in `among`, or -1."""
    return pc.index_in(names, value_set=among).fill_null(-1).to_numpy().astype(np.int32)


def repeated(names: pa.Array) -> list[str]:
    counts = names.value_counts()
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist()
