"""Stand-ins for a source's parts. They hold the facts that were remembered, and open the source at the first read."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from cellfeed_proto.errors import Unavailable
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.dataset.members import disk_notes
from cellfeed_server.sources.base import Matrix, Meter, Source, SourceTable, Stored, Values, changed
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.sources.discovery.stamps import SourceFiles
from cellfeed_server.sources.findings import Findings
from cellfeed_server.store.disk import Disk

Facts = dict[str, Any]  # Plain data.
Class = TypeVar("Class", bound=type)


class DeferredSource:
    """Opens a file once, when it is first needed. What is then noted and read shows in `findings` and `meter`."""

    __slots__ = ("_disk", "_files", "_lock", "_reading", "_source", "_spec", "findings", "meter")

    def __init__(self, spec: SourceSpec, files: SourceFiles, reading: tuple[str, ...], disk: Disk) -> None:
        self._spec, self._files, self._reading, self._disk = spec, files, reading, disk
        self._source: Source | None = None
        self.meter, self.findings, self._lock = _RelayedMeter(), Findings(), threading.Lock()

    def opened(self) -> Source:
        if self._source is None:
            with self._lock:
                self._source = self._source or self._open()
        return self._source

    def _open(self) -> Source:
        own = self._files.watched[0].file
        spec = self._spec if own is None else own.renewed(self._spec)
        try:
            with opening(spec, partial(disk_notes, self._disk, spec)) as source:
                self._refuse_another(source)
                source.findings.on_new = partial(self._copy_findings, source.findings)
        except Unavailable:
            raise
        except Exception:
            self._files.check()  # A change explains any failure.
            raise
        source.meter.total, self.meter.real = 0, source.meter
        return source

    def _refuse_another(self, source: Source) -> None:
        """From here on, the source itself pins its reads. A local file may be touched, which `Watch` judges."""
        files = self._files.every
        for file in files:
            if not is_url(file.path):
                file.check()
        same = all(source.stamps.get(file.path) == file.stamp for file in files if is_url(file.path))
        if not same or source.reading != self._reading or source.stamps.keys() - {file.path for file in files}:
            raise changed("was changed or replaced")

    def _copy_findings(self, findings: Findings) -> None:
        for finding in findings:
            self.findings.add(finding)

    def session(self) -> AbstractContextManager[Any]:
        return self.opened().session()


class _RelayedMeter(Meter):
    """Shows the count of the source's own meter, once there is one."""

    real: Meter | None = None

    def __init__(self) -> None:
        pass

    @property
    def total(self) -> int:  # type: ignore[override]
        return 0 if self.real is None else self.real.total


def facts_of(part: Matrix | Stored) -> Facts:
    """The attributes that its base class declares, where they differ from the defaults."""
    base = Matrix if isinstance(part, Matrix) else Stored
    found = {name: getattr(part, name) for name in inspect.get_annotations(base) if name not in ("shape", "dtype")}
    facts = {name: np.asarray(value).item() for name, value in found.items() if value != getattr(base, name)}
    return {"shape": [int(size) for size in part.shape], "dtype": part.dtype.str, **facts}


def _take_facts(part: Matrix | Stored, facts: Facts) -> None:
    for name, value in facts.items():
        setattr(part, name, sys.intern(value) if isinstance(value, str) else value)
    part.shape, part.dtype = tuple(facts["shape"]), np.dtype(facts["dtype"])


def _forwarding(stand_in: Class) -> Class:
    """Passes each method of the base class on to `real()`, so that no default of the base stands in for the source."""

    def forward(name: str) -> Callable[..., Any]:
        return lambda self, *arguments, **options: getattr(self.real(), name)(*arguments, **options)

    for name, _ in inspect.getmembers(stand_in.__bases__[0], inspect.isfunction):
        if name not in vars(stand_in):
            setattr(stand_in, name, forward(name))
    return stand_in


@_forwarding
class DeferredMatrix(Matrix):
    """`paged` holds the facts of what `for_paging` gives, if that is another matrix."""

    def __init__(self, source: DeferredSource, layer: str, facts: Facts, paged: Facts | None) -> None:
        self._source, self._layer, self._paged = source, layer, paged
        _take_facts(self, facts)

    def real(self) -> Matrix:
        return self._source.opened().layers[self._layer].matrix

    def for_paging(self, row_bytes: float) -> Matrix:
        if self._paged is None:
            return self
        return _PagedMatrix(cache(lambda: self.real().for_paging(row_bytes)), self._paged)


@_forwarding
class _PagedMatrix(Matrix):
    def __init__(self, real: Callable[[], Matrix], facts: Facts) -> None:
        self.real = real
        _take_facts(self, facts)


@_forwarding
class DeferredArray(Stored):
    def __init__(self, source: DeferredSource, name: str, facts: Facts) -> None:
        self._source, self._name = source, name
        _take_facts(self, facts)

    def real(self) -> Stored:
        return self._source.opened().obsm[self._name]


class DeferredTable(SourceTable):
    """The var of a layer or, for None, the obs."""

    def __init__(self, source: DeferredSource, layer: str | None, length: int, columns: list[str]) -> None:
        self._source, self._layer, self.length, self.columns = source, layer, length, columns

    def read(self, column: str | None, start: int, stop: int) -> Values:
        source = self._source.opened()
        return (source.obs if self._layer is None else source.layers[self._layer].var).read(column, start, stop)
