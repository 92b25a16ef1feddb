"""`python -m benchmarks [SUITE]...` runs suites, prints their tables, and updates results.json and the docs."""

import argparse
import json
import os
import platform
from pathlib import Path

from benchmarks import chart, docs
from benchmarks.harness import RESULTS, ROOT, Figures, load_results
from benchmarks.suites import SUITES, suite


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if "model name" in line), "unknown")
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


def measure(name: str) -> None:
    figures = {"machine": machine(), **suite(name).run()}
    print(name, json.dumps(figures, indent=1))
    print(*docs.suite_table(name, figures), sep="\n\n", flush=True)
    if name not in docs.UNPUBLISHED:
        RESULTS.write_text(json.dumps(load_results() | {name: figures}, indent=1) + "\n")


def write_docs(results: Figures) -> None:
    for page, text in docs.pages(results).items():
        page.write_text(text)
    if "peers" in results:
        chart.draw(results["peers"]["cases"], ROOT / "docs" / "speed.svg")


parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--docs", action="store_true", help="measure nothing, and only write the docs from results.json")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no suite {sorted(unknown)}; choose from {', '.join(SUITES)}")
# Every loader, and cellfeed's server with its client, gets the same two cores.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
try:
    for chosen in () if arguments.docs else arguments.suites or SUITES:
        measure(chosen)
finally:
    write_docs(load_results())
