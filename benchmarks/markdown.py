"""Figures as the docs write them."""

from collections.abc import Iterable, Sequence

from benchmarks.harness import Figures


def grid(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def rate(value: float) -> str:
    if value >= 999_500:
        return f"{value / 1e6:.2f}M"
    if value >= 1_000:
        return f"{value / 1e3:.{0 if value >= 10_000 else 1}f}k"
    return f"{value:.0f}"


def spread(case: Figures) -> str:
    """A case's rate, with the slowest and fastest of its runs."""
    low, high = map(rate, case["range"])
    return rate(case["cells_per_second"]) + (f" ({low} to {high})" if case["runs"] > 1 else "")


def times(value: float) -> str:
    return f"{value:.{2 if value < 2 else 1}f}\N{MULTIPLICATION SIGN}"


def median_of(cases: dict[str, Figures]) -> str:
    """How many runs stand behind cases that alternated."""
    runs = min(case["runs"] for case in cases.values())
    return "One run." if runs == 1 else f"Medians of {runs} runs."


def cases_in(figures: Figures) -> dict[str, Figures]:
    """The figures of a suite that has only cases, without the note of the machine."""
    return {name: case for name, case in figures.items() if name != "machine"}
