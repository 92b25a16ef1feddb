"""A default-ingested SOMA store, beside tiledbsoma-ml."""

from functools import partial

from benchmarks import data
from benchmarks.harness import Figures, alternate, best, once, ratio, trial
from benchmarks.markdown import grid, median_of, rate, spread, times
from benchmarks.suites.sampling import ORDERS

_ROOMY = "shuffle, with room"
_NO_SCRATCH = "shuffle, `--scratch-size 0`"


def run() -> Figures:
    store = data.soma()
    grid = [{"chunk": chunk} for chunk in (512, 2_048, 8_192, 16_384)]
    settings = best("soma", trial("peer_soma", store=store), grid)
    cases = alternate(
        {"cellfeed": trial("ours", path=store), "tiledbsoma-ml": trial("peer_soma", store=store, **settings)}
    )
    cases["tiledbsoma-ml"] |= {"settings": settings, **once("soma", dict)}
    return {"cases": cases, "ratio": ratio(cases, "cellfeed", "tiledbsoma-ml"), **with_a_tenth_of_the_memory()}


def with_a_tenth_of_the_memory() -> Figures:
    """First epochs with no --cache-dir. The shuffle is the default one."""
    ours = partial(trial, "ours", path=data.soma(), order=("Shuffle",))
    tenth = {"memory": data.packed_bytes() * data.SOMA_FILES // data.FILES // 10}
    cases = alternate(
        {
            _ROOMY: ours(),
            "shuffle": ours(server=tenth),
            **{name: ours(server=tenth, order=ORDERS[name]) for name in ("sequential", "balanced", "grouped")},
            _NO_SCRATCH: ours(server={**tenth, "scratch_size": 0}, most=4_096),
        }
    )
    return {"first_epoch_with_a_tenth_cached": cases, "tenth_over_room": ratio(cases, "shuffle", _ROOMY)}


def table(figures: Figures) -> list[str]:
    cases, small = figures["cases"], figures["first_epoch_with_a_tenth_cached"]
    peer = cases["tiledbsoma-ml"]
    roomy = small[_ROOMY]
    rows = [
        [
            name,
            spread(case),
            f"{case['cells_per_second'] / roomy['cells_per_second']:.0%}",
            times(case["source_mb"] / roomy["source_mb"]),
            f"{case['server_peak_mb']:,.0f}",
        ]
        for name, case in small.items()
    ]
    return [
        f"Ingestion takes {peer['conversion_seconds']:.0f} s. A first shuffled epoch runs at "
        f"{rate(cases['cellfeed']['cells_per_second'])} cells/s, {times(figures['ratio'])} tiledbsoma-ml at its best "
        f"chunk size ({peer['settings']['chunk']:,} rows). {median_of(cases)}",
        grid(["First epoch", "Cells/s", "Share of the first", "Bytes read, over the first", "Server peak, MB"], rows),
        median_of(small),
    ]
