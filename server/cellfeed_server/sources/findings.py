"""The findings that come up as a source or a dataset is opened and read."""

from collections.abc import Callable, Iterator
from typing import Any

from cellfeed_proto.findings import Finding, Subject


class Findings:
    """Each once, in the order found. Any thread may add one, also while the source is being served."""

    def __init__(self) -> None:
        self._found: dict[Finding, None] = {}
        self.on_new: Callable[[], None] | None = None

    def add(self, finding: Finding) -> None:
        if finding not in self._found:
            self._found[finding] = None
            if self.on_new is not None:
                self.on_new()

    def __iter__(self) -> Iterator[Finding]:
        return iter(list(self._found))

    def __len__(self) -> int:
        return len(self._found)


def recorded(finding: Finding) -> list[Any]:
    """A source's finding in a form that JSON can hold."""
    return [finding.code, finding.cause, finding.remedy, finding.subject, finding.rows]


def recalled(fields: list[Any]) -> Finding:
    code, cause, remedy, subject, rows = fields
    return Finding(code, cause, remedy, subject and Subject(*subject), rows=tuple(map(tuple, rows)))
