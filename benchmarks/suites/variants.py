"""cellfeed on other data, and with other options, against its own usual case."""

from typing import Any

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, Trial, alternate, into_page_cache, ratio, trial
from benchmarks.markdown import grid, median_of, rate, times
from benchmarks.trials import timed
from benchmarks.trials.transport import ONE_HOST, SOCKET, TITLES, check_transport, connection
from benchmarks.trials.warm import random_genes

USUAL = "batches of 512"


def warm(address: str, epochs: int = 2, most: int | None = None, transport: str = ONE_HOST, **options: Any) -> Trial:
    """Passes in this process over a server that has its data in RAM."""
    options = {"batch_size": 512, "obs": ["cell_type"], **options}
    cells = cellfeed.RemoteDataset(connection(address, transport), **options)
    timed((len(batch["index"]) for batch in cells), most=most)

    def one() -> Figures:
        figures = timed((len(batch["index"]) for _ in range(epochs) for batch in cells), most=most)
        check_transport(cells, transport)
        return {"cells_per_second": figures["cells_per_second"]}

    return one


def shares(cases: dict[str, Figures], base: str) -> dict[str, Figures]:
    return {name: {**figures, "share": ratio(cases, name, base)} for name, figures in cases.items()}


def subset_cache(address: str, genes: list[str]) -> Figures:
    """What an epoch of the subset, and then one of whole rows, add to the cache of a new server."""

    def epoch(**options: Any) -> tuple[int, float]:
        batches = cellfeed.RemoteDataset(address, batch_size=512, layout="scipy", **options)
        entries = sum(batch["X"].nnz for batch in batches)
        return entries, cellfeed.connect(address).status()["counters"]["ram_cache_bytes"]

    (cut_entries, cut_bytes), (entries, both_bytes) = epoch(genes=genes), epoch()
    return {
        "subset_mb": cut_bytes / 1e6,
        "whole_rows_mb": (both_bytes - cut_bytes) / 1e6,
        "share_of_non_zeros": cut_entries / entries,
    }


def run() -> Figures:
    plain, floats = data.plain(), data.floats()
    with cellfeed.local(plain) as counts, cellfeed.local(floats) as normalised:
        genes = random_genes(cellfeed.connect(counts.address).var()["feed_gene"].to_pylist())
        into_page_cache(plain)
        cache = subset_cache(counts.address, genes)
        options: dict[str, dict[str, Any]] = {
            USUAL: {},
            "2,000 genes, sparse": {"genes": genes, "epochs": 4},
            "2,000 genes, dense": {"genes": genes, "epochs": 4, "layout": "dense"},
            "dense, all genes": {"most": 25_000, "layout": "dense"},
            "batches of 32": {"batch_size": 32},
            "batches of 4,096": {"batch_size": 4_096},
            "log-normalised floats": {"address": normalised.address},
        }
        cases = {
            f"{name}, {title}": warm(**{"address": counts.address, **settings}, transport=transport)
            for name, settings in options.items()
            for transport, title in TITLES.items()
        }
        warm_cases = shares(alternate(cases), f"{USUAL}, {TITLES[SOCKET]}")
    first = {
        "counts, cold page cache": trial("ours", path=plain, cold=True, transport=ONE_HOST),
        "counts": trial("ours", path=plain, transport=ONE_HOST),
        "log-normalised floats": trial("ours", path=floats, transport=ONE_HOST),
    }
    return {"warm": warm_cases, "subset_cache": cache, "first_epoch": shares(alternate(first), "counts")}


def table(figures: Figures) -> list[str]:
    cases, cache, first = figures["warm"], figures["subset_cache"], figures["first_epoch"]

    def row(name: str) -> list[str]:
        both = (cases[f"{name}, {title}"] for title in TITLES.values())
        return [name, *(text for case in both for text in (rate(case["cells_per_second"]), times(case["share"])))]

    names = dict.fromkeys(name.rpartition(", ")[0] for name in cases)
    first_rows = [
        [name, rate(case["cells_per_second"]), rate(case["with_start_up"]), f"{case['cache_mb']:,.0f}"]
        for name, case in first.items()
    ]
    return [
        grid(["From warm RAM", "Over the socket, cells/s", "Ratio", "On one host, cells/s", "Ratio"], map(row, names)),
        f"{median_of(cases)} Each ratio is to {USUAL} over the socket. The 2,000 genes have "
        f"{cache['share_of_non_zeros']:.1%} of the non-zeros, and take {cache['subset_mb']:.0f} MB of cache, which is "
        f"{cache['subset_mb'] / cache['whole_rows_mb']:.1%} of what whole rows take.",
        grid(["First epoch, on one host", "Cells/s", "With start-up", "Cache, MB"], first_rows),
        median_of(first),
    ]
