"""A source's obs under the options `rename`, `constants` and `relabel`, in that order."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.label_map import LabelMap
from cellfeed_server.sources.base import SourceTable, Values


def stored_names(columns: list[str], spec: SourceSpec) -> dict[str, str | None]:
    """For each column that is served, the stored one; or None for a constant."""
    found: dict[str, str | None] = {}
    for stored in columns:
        if (other := found.setdefault(name := spec.rename.get(stored, stored), stored)) != stored:
            raise DataError(f"rename would call both {other!r} and {stored!r} {name!r}; give one of them another name")
    for name in spec.constants:
        if found.setdefault(name, None) is not None:
            raise DataError(f"it has a column {name!r} already; leave it out of constants, or rename the stored one")
    return found


class HarmonisedObs(SourceTable):
    """`names` is from `stored_names`."""

    def __init__(
        self, stored: SourceTable, names: dict[str, str | None], spec: SourceSpec, relabel: Mapping[str, LabelMap]
    ) -> None:
        self.stored, self._names, self._constants, self._relabel = stored, names, spec.constants, relabel
        self.length, self.columns = stored.length, list(names)

    def read(self, column: str | None, start: int, stop: int) -> Values:
        if column is None:
            return self.stored.read(None, start, stop)
        values = self.before_relabelling(column, start, stop)
        return self._relabel[column].apply(values) if column in self._relabel else values

    def before_relabelling(self, column: str, start: int, stop: int) -> Values:
        if (stored := self._names[column]) is not None:
            return self.stored.read(stored, start, stop)
        if isinstance(value := self._constants[column], str):
            return Values(pa.DictionaryArray.from_arrays(np.zeros(stop - start, np.int8), [value]))
        return Values(pa.repeat(value, stop - start))
