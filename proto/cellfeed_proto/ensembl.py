"""An Ensembl id names one gene whatever its version."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_VERSIONED = r"^(ENS[A-Z]*\d{11})\.\d+(_PAR_Y)?$"


def _has_ids(names: pa.Array) -> bool:
    return bool(pc.any(pc.starts_with(names, "ENS")).as_py())


def without_versions(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, _VERSIONED, r"\1\2") if _has_ids(names) else names


def respelled(wanted: pa.Array, known: pa.Array) -> pa.Array:
    """The wanted names, with each that differs from a known one only in its version spelled as that one.

    Of several that could be one known gene, the one that is spelled like it, or else the first, is that gene.
    """
    if not _has_ids(wanted):
        return wanted
    exact = pc.index_in(wanted, known).fill_null(-1).to_numpy()
    if exact.min() >= 0:
        return wanted
    near = pc.index_in(without_versions(wanted), without_versions(known)).fill_null(-1).to_numpy().copy()
    near[(exact >= 0) | np.isin(near, exact)] = -1
    is_first = np.zeros(len(near), np.bool_)
    is_first[np.unique(near, return_index=True)[1]] = True
    taken = is_first & (near >= 0)
    return pc.if_else(taken, known.take(pa.array(near, mask=~taken)), wanted)


def respelled_list(wanted: Sequence[str], known: Sequence[object]) -> list[str]:
    """`respelled`, against the names among a vocabulary's keys."""
    texts = pa.array([name for name in known if isinstance(name, str)], pa.large_string())
    return respelled(pa.array(list(wanted), pa.large_string()), texts).to_pylist()
