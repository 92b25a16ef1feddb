"""Today's code beside the last release, case by case, with the two alternating."""

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks import data
from benchmarks.harness import ROOT, WORK, Figures, Trial, alternate, call, ratio, start, trial
from benchmarks.markdown import grid, median_of, rate, times
from benchmarks.suites.sampling import ORDERS
from benchmarks.trials.warm import PASSES, cases
from tests.releases.trees import RELEASES, importing, unpacked


def ask(process: Any, case: str) -> Figures:
    print(case, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def with_new_servers(side: str, env: dict[str, str]) -> dict[str, Trial]:
    plain, tenth = data.plain(), {"memory": data.packed_bytes() // 10}
    on_disk = {"memory": data.packed_bytes() // 4, "cache_dir": WORK / f"cache-{side}"}
    call("ours", env=env, path=plain, server=on_disk)
    ours = partial(trial, "ours", env=env)
    return {
        "first epoch, plain": ours(path=plain),
        "first epoch, gzip": ours(path=data.gzip()),
        "first epoch, floats": ours(path=data.floats()),
        "first epoch, SOMA": ours(path=data.soma()),
        "warm disk cache": ours(path=plain, server=on_disk, epochs=2),
        **{
            f"a tenth cached, {name}": ours(path=plain, server=tenth, order=how, most=100_000)
            for name, how in ORDERS.items()
        },
    }


def compare(trials: dict[str, dict[str, Trial]]) -> Figures:
    found = alternate({f"{case}: {side}": trials[side][case] for case in trials["today"] for side in trials}, 3)
    return {
        case: {
            **{side: found[f"{case}: {side}"]["cells_per_second"] for side in trials},
            "ratio": ratio(found, f"{case}: today", f"{case}: release"),
            "runs": found[f"{case}: today"]["runs"],
        }
        for case in trials["today"]
    }


def run() -> Figures:
    sides = {"release": importing(unpacked(RELEASES[-1], WORK / "releases")), "today": importing(ROOT)}
    names = [*cases([str(gene) for gene in range(2_000)]), *PASSES]
    with ExitStack() as stack:
        processes = {
            side: stack.enter_context(start("warm", env=env, path=data.plain())) for side, env in sides.items()
        }
        warm = compare({side: {name: partial(ask, one, name) for name in names} for side, one in processes.items()})
    cold = compare({side: with_new_servers(side, env) for side, env in sides.items()})
    return {"release": RELEASES[-1], "cases": {**warm, **cold}}


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    rows = [[name, rate(case["release"]), rate(case["today"]), times(case["ratio"])] for name, case in cases.items()]
    return [grid(["Case", f"Release {figures['release']}, cells/s", "This code", "Ratio"], rows), median_of(cases)]
