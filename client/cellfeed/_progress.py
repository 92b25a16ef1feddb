"""A progress bar, for the commands and for the calls that keep a user waiting."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(title: str, hidden: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the amounts done and in all. The bar is on standard error, if that is a terminal."""
    if hidden or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
