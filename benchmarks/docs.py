"""Fills each region of the docs, from `<!-- figures: NAME -->` to `<!-- end -->`, from results.json."""

import re
from functools import partial
from pathlib import Path

from benchmarks.harness import ROOT, Figures
from benchmarks.markdown import grid
from benchmarks.suites import SUITES, suite

PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "deployment.md"]
REGION = re.compile(r"<!-- figures: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
# These suites serve work on cellfeed itself. Their tables are printed, and no page shows them.
UNPUBLISHED = ("checks", "chunks", "growth", "queries", "release")
LINK_BYTES_A_SECOND = 10e9 / 8
DEFAULT_WINDOW = 65_536


def sizing(limits: Figures, scale: Figures) -> list[str]:
    packed = next(iter(scale["cases"].values()))["wire_bytes_per_cell"]
    held = scale["20 million thin cells"]["bytes_per_cell"]
    per_cell = {
        "Cache that holds it all": (packed / 1e12, "TB"),
        f"Memory beside the cache, at {held:.0f} bytes a cell, on each replica": (held / 1e9, "GB"),
    }
    for source in ("plain H5AD", "gzip H5AD", "RAM"):
        seconds = limits[f"serving from {source}"]["server_cpu_microseconds_per_cell"] / 1e6
        per_cell[f"Server time for an epoch from {source}"] = seconds / 3600, "core-hours"
    per_cell["An epoch over one 10 Gb/s link"] = packed / LINK_BYTES_A_SECOND / 60, "minutes"
    rows = [
        [name, *(f"{float(f'{cost * cells:.2g}'):g} {unit}" for cells in (1e8, 1e9))]
        for name, (cost, unit) in per_cell.items()
    ]
    return [
        grid(["", "100 million cells", "1 billion cells"], rows),
        "With no cache for the data, each job needs memory for two windows: "
        f"{2 * DEFAULT_WINDOW * packed / 1e6:.0f} MB with the default shuffle.",
    ]


def suite_table(name: str, figures: Figures) -> list[str]:
    if "skipped" in figures:
        return [f"Suite `{name}` was skipped. {figures['skipped']}"]
    return [*suite(name).table(figures), f"*Suite `{name}`, on {figures['machine']}.*"]


# For each region, what writes it and the suites whose figures it takes.
WRITERS = {
    **{name: (partial(suite_table, name), [name]) for name in SUITES if name not in UNPUBLISHED},
    "headline": (lambda figures: suite("peers").headline(figures), ["peers"]),
    "cost": (lambda figures: [suite("fed").shares(figures)], ["fed"]),
    "sizing": (sizing, ["limits", "scale"]),
}


def pages(results: Figures) -> dict[Path, str]:
    """The text that each page should have. A region whose suite has no results is left as it is."""

    def fill(region: re.Match[str]) -> str:
        write, needed = WRITERS[region[1]]
        if not all(name in results for name in needed):
            return region[0]
        paragraphs = write(*(results[name] for name in needed))
        return "\n\n".join([f"<!-- figures: {region[1]} -->", *paragraphs, "<!-- end -->"])

    return {page: REGION.sub(fill, page.read_text()) for page in PAGES}
