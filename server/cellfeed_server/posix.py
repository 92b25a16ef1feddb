"""File reads from inside kernels, so that many small reads cost no Python and hold no GIL."""

import os

import numpy as np
from numba import types

from cellfeed_proto.native import Array, at, copy, kernel

_pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))
c_open = types.ExternalFunction("open", types.int32(types.int64, types.int32))
c_close = types.ExternalFunction("close", types.int32(types.int32))


@kernel
def _read_from_memory(table: int, target: int, size: int, offset: int) -> bool:
    """At `table` lie the number of extents, then their ascending starts, their stops, and their addresses."""
    words = at(table, np.int64)
    count = words[0]
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if words[1 + middle] <= offset:
            low = middle + 1
        else:
            high = middle
    if low == 0 or offset + size > words[count + low]:
        return False
    copy(target, words[2 * count + low] + offset - words[low], size)
    return True


@kernel
def read_fully(descriptor: int, target: int, size: int, offset: int) -> bool:
    """A descriptor below -1 is that of some `Extents`: parts of a file that were fetched into memory."""
    if descriptor < -1:
        return size <= 0 or _read_from_memory(-descriptor, target, size, offset)
    failures = 0
    while size > 0:
        got = _pread(descriptor, target, size, offset)
        if got > 0:
            target = target + got
            size = size - got
            offset = offset + got
        else:
            # A signal may interrupt a read; a real fault fails each time.
            failures += 1
            if got == 0 or failures > 3:
                return False
    return True


@kernel
def read_pieces(descriptor: int, targets: Array, sizes: Array, offsets: Array) -> bool:
    """Reads each piece of a file to its address. False if one is cut short."""
    whole = True
    for i in range(len(sizes)):
        whole = whole and read_fully(descriptor, targets[i], sizes[i], offsets[i])
    return whole


if hasattr(os, "posix_fadvise"):
    _advise = types.ExternalFunction("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))

    @kernel
    def will_need(descriptor: int, offset: int, size: int) -> None:
        """Starts a read into the system's page cache, without waiting for it."""
        _advise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)

else:

    @kernel
    def will_need(descriptor: int, offset: int, size: int) -> None:
        """This system takes no advice."""
