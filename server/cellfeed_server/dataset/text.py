"""Any column as text, and its digest."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.keyed import digest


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


def text_digest(values: pa.Array) -> str:
    values = as_text(values).fill_null("\0")
    if not len(values):
        return digest("")
    offsets = np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)
    return digest(offsets - offsets[0], np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]])
