"""What checking a query adds to the wait for its first batch, beside a release that checked far less."""

from benchmarks import data
from benchmarks.harness import ROOT, WORK, Figures, alternate, ratio, trial
from benchmarks.markdown import grid, median_of, times
from tests.releases.trees import importing, unpacked

RELEASE = "16db584"
_WAIT = "first_batch_seconds"


def run() -> Figures:
    sides = {"release": importing(unpacked(RELEASE, WORK / "releases")), "today": importing(ROOT)}
    folders = {"The atlas": data.plain(), "The atlas in gzip": data.gzip(), "2,000 files": data.many_distinct_files()}
    cases = {}
    for name, path in folders.items():
        trials = {side: trial("ours", env=env, path=path, order=("Shuffle",), most=1) for side, env in sides.items()}
        for one in trials.values():
            one()  # Compiles the kernels.
        found = alternate(trials)
        cases[name] = {
            **{side: figures[_WAIT] for side, figures in found.items()},
            **{f"{side}_ready": figures["ready_seconds"] for side, figures in found.items()},
            "ratio": ratio(found, "today", "release", _WAIT),
            "runs": found["today"]["runs"],
        }
    return {"cases": cases}


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    rows = [[name, f"{x['release']:.2f}", f"{x['today']:.2f}", times(x["ratio"])] for name, x in cases.items()]
    return [grid(["From the server's start, s", f"Release {RELEASE}", "This code", "Ratio"], rows), median_of(cases)]
