"""A default-ingested SOMA store, beside tiledbsoma-ml."""

from benchmarks import data
from benchmarks.harness import Figures, alternate, best, once, ratio, trial
from benchmarks.markdown import grid, median_of, rate, spread, times
from benchmarks.suites.sampling import ORDERS


def run() -> Figures:
    store = data.soma()
    grid = [{"chunk": chunk} for chunk in (512, 2_048, 8_192, 16_384)]
    settings = best("soma", trial("peer_soma", store=store), grid)
    cases = alternate(
        {"cellfeed": trial("ours", path=store), "tiledbsoma-ml": trial("peer_soma", store=store, **settings)}
    )
    cases["tiledbsoma-ml"] |= {"settings": settings, **once("soma", dict)}
    tenth = {"memory": data.packed_bytes() * data.SOMA_FILES // data.FILES // 10}
    cold = {
        name: trial("ours", path=store, server=tenth, order=order, most=4_096 if name != "sequential" else None)
        for name, order in ORDERS.items()
    }
    return {
        "cases": cases,
        "ratio": ratio(cases, "cellfeed", "tiledbsoma-ml"),
        "first_epoch_with_a_tenth_cached": alternate(cold, 1),
    }


def table(figures: Figures) -> list[str]:
    cases, small = figures["cases"], figures["first_epoch_with_a_tenth_cached"]
    peer = cases["tiledbsoma-ml"]
    rows = [[name, spread(case), f"{case['server_peak_mb']:,.0f}"] for name, case in small.items()]
    return [
        f"Ingestion takes {peer['conversion_seconds']:.0f} s. A first shuffled epoch runs at "
        f"{rate(cases['cellfeed']['cells_per_second'])} cells/s, {times(figures['ratio'])} tiledbsoma-ml at its best "
        f"chunk size ({peer['settings']['chunk']:,} rows). {median_of(cases)}",
        grid(["Order, with a tenth cached", "Cells/s", "Server peak, MB"], rows),
        median_of(small),
    ]
