"""Where each cell's tokens lie in a batch: in padded rows, or packed end to end."""

from typing import NamedTuple

import numpy as np

from cellfeed._batch.buffers import Buffers
from cellfeed._batch.tokens import fill
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array, kernel, ptr

_MOST_PACKED = 2**31 - 1  # Attention kernels take cu_seqlens as int32.


class TokenRows(NamedTuple):
    """Cell i owns `starts[i]` to `starts[i + 1]` of the flattened arrays, and fills the first `lengths[i]` of that."""

    starts: Array
    lengths: Array
    leading: int  # Special tokens, which `lengths` counts.
    trailing: int
    width: int  # The most that a cell owns.
    shape: tuple[int, ...]

    @classmethod
    def of(cls, genes: Array, leading: int, trailing: int, max_length: int | None, padding: str) -> "TokenRows":
        """For cells with these numbers of genes."""
        lengths = genes + (leading + trailing)
        lengths = lengths if max_length is None else np.minimum(lengths, max_length)
        width = max_length if max_length and padding == "max_length" else int(lengths.max(initial=leading + trailing))
        if padding != "packed":
            return cls(np.arange(len(genes) + 1) * width, lengths, leading, trailing, width, (len(genes), width))
        starts = np.concatenate(([0], np.cumsum(lengths)))
        if starts[-1] > _MOST_PACKED:
            raise Error(f"a packed batch of {starts[-1]:,} tokens is past {_MOST_PACKED:,}; lower batch_size")
        return cls(starts, lengths, leading, trailing, width, (int(starts[-1]),))

    def bounds(self, buffers: Buffers) -> dict[str, Array]:
        """The parts of a batch that tell a model where each cell ends."""
        if len(self.shape) == 1:
            positions = buffers.empty(self.shape, np.int64)
            _positions(self.starts, positions)
            return {"cu_seqlens": self.starts.astype(np.int32), "position_ids": positions}
        mask = buffers.empty(self.shape, np.bool_)
        _real(self.lengths, mask.view(np.uint8))
        return {"mask": mask}


@kernel
def _positions(starts: Array, out: Array) -> None:
    for row in range(len(starts) - 1):
        positions = ptr(out, starts[row])
        for i in range(starts[row + 1] - starts[row]):
            positions[i] = i


@kernel
def _real(lengths: Array, out: Array) -> None:
    for row in range(len(lengths)):
        flags = ptr(out, row * out.shape[1])
        fill(flags, 0, lengths[row], 1)
        fill(flags, lengths[row], out.shape[1], 0)
