"""Any column as text, and its digest."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.keyed import digest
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
