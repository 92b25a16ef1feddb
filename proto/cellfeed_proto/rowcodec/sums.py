"""Sums and searches packed rows without unpacking them."""

import numpy as np

from cellfeed_proto.native import Array, at, kernel
from cellfeed_proto.rowcodec.forms import HALVES, MAX_WIDTH, PLAIN, SMALL, TABLE, Section, sections


@kernel
def _sum_values(section: Section, n: int, like: Array) -> float:
    form, where, extras = section
    octets, half, small, total = at(where, np.uint8), (n + 1) // 2, np.int64(0), 0.0
    if form == HALVES:
        halves, patches = np.int32(0), at(where + half, np.uint16)
        for i in range(half):
            halves = np.int32(halves + np.uint8((octets[i] & 15) + (octets[i] >> 4)))
        for i in range(extras):
            place = np.int64(patches[2 * i])
            replaced = np.int64(octets[place % half]) >> 4 * (place // half) & 15
            small += np.int64(patches[2 * i + 1]) - replaced
        small += halves
    elif form == SMALL:
        for i in range(n):
            small += np.int64(octets[i])
        for i in range(extras):
            total += at(where + n + 4 * extras, like)[i]
    elif form == TABLE:
        for i in range(n):
            total += at(where + n, like)[octets[i]]
    elif form == PLAIN:
        for i in range(n):
            total += at(where, like)[i]
    return total + small


@kernel
def sum_rows(addresses: Array, sizes: Array, like: Array, sums: Array) -> None:
    """Unlike the decoder this checks nothing, so the rows must be as the encoder wrote them."""
    for row in range(len(addresses)):
        sums[row] = 0
        if sizes[row]:
            n, _, values = sections(addresses[row], sizes[row], like.itemsize, MAX_WIDTH)
            sums[row] = _sum_values(values, n, like)


@kernel
def any_row_holds(addresses: Array, sizes: Array, wanted: Array) -> bool:
    """For one negative value of the rows' own type, so of a row of counts only the header is read."""
    value, found = wanted[0], False
    for row in range(len(addresses)):
        if sizes[row]:
            n, _, (form, where, extras) = sections(addresses[row], sizes[row], wanted.itemsize, MAX_WIDTH)
            skipped, count = (n + 4 * extras, n, 0, 0)[form], (extras, extras, n, 0)[form]
            values = at(where + skipped, wanted)
            for i in range(count):
                found |= values[i] == value
    return found
