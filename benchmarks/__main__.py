"""`python -m benchmarks [SUITE]...` runs suites and stores their figures in results.json."""

import importlib
import json
import os
import platform
import sys
from pathlib import Path

from benchmarks import chart

SUITES = (
    "peers", "variants", "sampling", "scale", "queries", "soma", "load", "limits", "chunks", "network", "release",
)  # fmt: skip
RESULTS = Path(__file__).with_name("results.json")

if unknown := set(sys.argv[1:]) - set(SUITES):
    sys.exit(f"no suite {sorted(unknown)}; choose from {', '.join(SUITES)}")
# Every loader, and cellfeed's server with its client, gets the same two cores.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
model = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), ": unknown")
for name in sys.argv[1:] or SUITES:
    figures = importlib.import_module(f"benchmarks.suites.{name}").run()
    print(name, json.dumps(figures, indent=1))
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[name] = {"machine": f"{model.split(': ')[1]}, 2 cores, Python {platform.python_version()}", **figures}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    if name == "peers":
        chart.draw(figures["cases"], RESULTS.parent.parent / "docs" / "speed.svg")
