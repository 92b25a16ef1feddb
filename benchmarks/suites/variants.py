"""cellfeed on other data, and with other options, against its own usual case."""

from typing import Any

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, Trial, alternate, ratio, trial
from benchmarks.trials import timed


def warm(address: str, epochs: int = 2, most: int | None = None, **options: Any) -> Trial:
    """Passes in this process over a server that has its data in RAM."""
    cells = cellfeed.RemoteDataset(address, **{"batch_size": 512, "obs": ["cell_type"], **options})
    timed((len(batch["index"]) for batch in cells), most=most)

    def one() -> Figures:
        figures = timed((len(batch["index"]) for _ in range(epochs) for batch in cells), most=most)
        return {"cells_per_second": figures["cells_per_second"]}

    return one


def shares(cases: dict[str, Figures], base: str) -> dict[str, Figures]:
    return {name: {**figures, "share": ratio(cases, name, base)} for name, figures in cases.items()}


def run() -> Figures:
    plain, floats = data.plain(), data.floats()
    with cellfeed.local(plain) as counts, cellfeed.local(floats) as normalised:
        genes = cellfeed.connect(counts.address).var()["feed_gene"].to_pylist()[::30][:2_000]
        cases = {
            "batches of 512": warm(counts.address),
            "batches of 64": warm(counts.address, batch_size=64),
            "batches of 4,096": warm(counts.address, batch_size=4_096),
            "log-normalised floats": warm(normalised.address),
            "dense, all genes": warm(counts.address, most=50_000, layout="dense"),
            "2,000 genes, sparse": warm(counts.address, genes=genes),
            "2,000 genes, dense": warm(counts.address, genes=genes, layout="dense"),
        }
        warm_cases = shares(alternate(cases), "batches of 512")
    first = {
        "counts, cold page cache": trial("ours", path=plain, cold=True),
        "counts": trial("ours", path=plain),
        "log-normalised floats": trial("ours", path=floats),
    }
    return {"warm": warm_cases, "first_epoch": shares(alternate(first), "counts")}
