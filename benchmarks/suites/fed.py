"""What each loader costs a training loop."""

from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.harness import WORK, Figures, Trial, alternate, best, call, once, ratio, trial
from benchmarks.markdown import grid, median_of, spread, times
from benchmarks.suites.peers import ANNBATCH, ANNBATCH_RELEASE, ANNBATCH_SETTINGS, environment
from benchmarks.trials.transport import ONE_HOST, SOCKET, TITLES

DENSE, SPARSE = "128 cells, 2,000 genes, dense", "32 cells, all genes, sparse"
MEMORY = "SciPy, in memory"
OURS = {transport: f"cellfeed, {TITLES[transport]}" for transport in (ONE_HOST, SOCKET)}
STREAMED, ANNDATA = "streamed", "from AnnData in memory"


def annbatch(source: Path, **options: Any) -> Trial:
    """At the settings that leave the loop the most."""
    # An environment of its own, since annbatch imports torch where it can, and would count it in other suites' memory.
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    python = environment("annbatch-torch", "3.12", ANNBATCH_RELEASE, torch)
    store = WORK / f"annbatch-{source.name}.zarr"
    once(f"store-{store.stem}", lambda: call("peer_annbatch", python, store=store, convert=source))
    base = trial("fed_annbatch", python, store=store, **options)
    return partial(base, **best(f"fed-{store.stem}", base, ANNBATCH_SETTINGS, "share"))


def loaders(batch_size: int, dense: bool) -> dict[str, Trial]:
    """cellfeed picks the 2,000 genes out of the atlas. The others are given a copy that has only those."""
    source = data.few_genes() if dense else data.plain()
    ours = {"path": data.plain(), "batch_size": batch_size, "genes": data.chosen_genes() if dense else None}
    return {
        **{name: trial("fed_ours", transport=transport, **ours) for transport, name in OURS.items()},
        MEMORY: trial("fed_memory", path=source, batch_size=batch_size, dense=dense),
        ANNBATCH: annbatch(source, batch_size=batch_size, dense=dense),
    }


def run() -> Figures:
    loops = {DENSE: alternate(loaders(128, dense=True), 3), SPARSE: alternate(loaders(32, dense=False), 3)}
    plate = partial(trial, "scvi_epoch", path=data.few_genes() / "plate0.h5ad")
    return {"loops": loops, "scvi": alternate({STREAMED: plate(streamed=True), ANNDATA: plate(streamed=False)}, 3)}


def shares(figures: Figures) -> str:
    loops = figures["loops"]
    rows = [[name, *(f"{cases[name]['share']:.0%}" for cases in loops.values())] for name in loops[DENSE]]
    return grid(["The share of its own rate that a loop keeps", *loops], rows)


def table(figures: Figures) -> list[str]:
    dense, scvi = figures["loops"][DENSE], figures["scvi"]
    rows = [[name, spread(case), times(ratio(scvi, name, ANNDATA))] for name, case in scvi.items()]
    return [
        shares(figures),
        f"{median_of(dense)} A step alone takes {dense[MEMORY]['step_microseconds']:.0f} µs.",
        grid(["scVI's second epoch", "Cells/s", "Ratio"], rows),
        median_of(scvi),
    ]
