"""What keeps the server's start short. Most of it is the import of libraries."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Around the first imports of a process that is the server's own."""
    # The server does no linear algebra, and OpenBLAS's threads spin on every core as they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # Nearly all that an import makes is kept.
    try:
        _put_off_pandas()
        yield
    finally:
        gc.freeze()  # So that no later collection walks the libraries' objects while it holds the GIL.
        gc.enable()


class _NoPandas:
    def find_spec(self, name: str, *details: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _put_off_pandas() -> None:
    """Arrow imports pandas when it makes its first array, only to ask whether it was given a Series."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def use_pandas() -> None:
    """Has Arrow look for pandas again, for the libraries that pass it Series."""
    import pyarrow as pa

    pa.array([]).to_pandas()
