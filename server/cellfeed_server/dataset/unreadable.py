"""Leaves out the layers and obsm arrays that cannot be read, so that they cost only themselves. X is never left out."""

import math

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.catalog.survey import sample_matrix, sample_rows
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Layer, Source

ORDINARY_CHUNK = 128 << 20  # Allowed under any budget.


def leave_out_huge_chunks(source: Source, layers: dict[str, Layer], budget: float) -> None:
    """Decoding a chunk takes at least twice its size."""
    largest = max(ORDINARY_CHUNK, budget / 2)

    for name, (matrix, _) in list(layers.items()):
        if matrix.decode_bytes > largest:
            _leave_out(source, layers, name, _too_large(matrix.decode_bytes))
    for name, array in list(source.obsm.items()):
        if array.decode_bytes > largest:
            cause = f"obsm {name!r} is left out: {_too_large(array.decode_bytes)}"
            source.findings.add(Finding("left_out", cause, subject=Subject("obsm", name)))
            del source.obsm[name]


def _too_large(size: int) -> str:
    return (
        f"its matrix has chunks of {size / 1e6:,.0f} MB that can only be decoded whole; write it again with smaller "
        f"chunks, or raise --memory to {math.ceil(2 * size / 2**20)}MiB"
    )


def leave_out_corrupt(source: Source, layers: dict[str, Layer], runs: int) -> bool:
    """For use when a survey has failed. True if a layer's samples were the cause."""
    source.check()
    rows, before = sample_rows(source.obs.length, runs), len(layers)
    for name, (matrix, _) in list(layers.items()):
        try:
            with naming(name):
                sample_matrix(matrix, rows)
        except DataError as error:
            _leave_out(source, layers, name, str(error).removeprefix(f"{name}: "))
    return len(layers) < before


def _leave_out(source: Source, layers: dict[str, Layer], name: str, cause: str) -> None:
    if name == "X" or len(layers) == 1:
        raise DataError(cause)
    source.findings.add(Finding("left_out", f"its layer {name!r} is left out: {cause}", subject=Subject("layer", name)))
    del layers[name]
