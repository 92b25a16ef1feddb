"""A progress bar, for the commands and for the calls that keep a user waiting."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cellfeed_proto import waiting


class _UrgentReason:
    """What holds the bar up, such as a compilation. rich asks again at each refresh."""

    def __rich__(self) -> str:
        return waiting.urgent_reason()


@contextmanager
def progress(title: str, hidden: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the amounts done and in all. The bar is on standard error, if that is a terminal."""
    if hidden or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty() and waiting.on_terminal()):
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn("line"),
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.RenderableColumn(_UrgentReason()),
    )
    with waiting.paused(), bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
