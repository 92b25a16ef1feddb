"""A uniform shuffle from a disk cache that the system's page cache holds, and from one that it does not."""

from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, ratio, trial
from benchmarks.markdown import grid, median_of, spread

_WARM, _COLD = "In the page cache", "Dropped from it before the epoch"


def run() -> Figures:
    settings = {"data": data.plain(), "cache": WORK / "cache", "memory": data.packed_bytes() // 10}
    cases = alternate({name: trial("cold_cache", **settings, cold=name == _COLD) for name in (_WARM, _COLD)})
    return {"cases": cases, "ratio": ratio(cases, _COLD, _WARM)}


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    rows = [[name, spread(case), f"{case['device_mb']:,.0f}"] for name, case in cases.items()]
    return [
        grid(["The disk cache's files", "Cells/s", "Read from the device, MB"], rows),
        f"The second runs at {figures['ratio']:.0%} of the first's rate. {median_of(cases)}",
    ]
