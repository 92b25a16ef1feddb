"""One server with its data in RAM, and a trainer that runs a case for each name that standard input gives."""

import json
import sys
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

import cellfeed
from benchmarks.trials import timed
from benchmarks.trials.transport import check_transport, connection

TOKENS = 2_048
_FIRST_GENES = count(0, 13)  # A share is kept, so each is of other genes.
PASSES: dict[str, Callable[[Any, list[str]], Any]] = {
    "share": lambda client, genes: client.obs(
        columns=["plate"], where=f"share({genes[next(_FIRST_GENES) :][:13]}) < 0.2"
    ),
    "gene statistics": lambda client, genes: client.gene_stats(),
    "aggregate": lambda client, genes: client.aggregate(by="cell_type"),
}


def random_genes(genes: list[str]) -> list[str]:
    return [genes[i] for i in np.sort(np.random.default_rng(0).choice(len(genes), 2_000, replace=False))]


def cases(genes: list[str]) -> dict[str, tuple[int, dict[str, Any]]]:
    """For each case, how many cells are timed, and its options."""
    subset = random_genes(genes)
    vocab, medians = (
        ["<pad>", *genes],
        dict(zip(genes, np.random.default_rng(0).uniform(0.5, 5, len(genes)), strict=True)),
    )
    return {
        "batches of 512": (400_000, {}),
        "uniform shuffle": (400_000, {"order": cellfeed.Shuffle(1)}),
        "batches of 64": (200_000, {"batch_size": 64}),
        "batches of 4,096": (400_000, {"batch_size": 4_096}),
        "dense, all genes": (25_000, {"layout": "dense"}),
        "2,000 genes, sparse": (400_000, {"genes": subset}),
        "2,000 genes, dense": (400_000, {"genes": subset, "layout": "dense"}),
        "normalised": (400_000, {"preprocess": [cellfeed.Normalize(), cellfeed.Log1p()]}),
        "balanced": (400_000, {"order": cellfeed.Weighted("cell_type")}),
        "grouped": (400_000, {"order": cellfeed.Grouped(["cell_type", "donor"], 64)}),
        "gene tokens": (100_000, {"preprocess": [cellfeed.GeneTokens(vocab, max_length=TOKENS)]}),
        "gene tokens, 51 bins": (50_000, {"preprocess": [cellfeed.GeneTokens(vocab, max_length=TOKENS, bins=51)]}),
        "rank tokens": (50_000, {"preprocess": [cellfeed.RankTokens(vocab, medians)]}),
    }


def run(path: str) -> None:
    with cellfeed.local(path) as server:
        client = cellfeed.connect(server.address)
        genes = client.var()["feed_gene"].to_pylist()
        n_cells = client.datasets()[0]["n_cells"]
        known = cases(genes)
        streams = {}
        for name in map(str.strip, sys.stdin):
            if name in PASSES:
                started = time.perf_counter()
                PASSES[name](client, genes)
                print(json.dumps({"cells_per_second": n_cells / (time.perf_counter() - started)}), flush=True)
                continue
            most, options = known[name]
            if name not in streams:
                options = {"batch_size": 512, "obs": ["cell_type"], "repeat": True, **options}
                streams[name] = cellfeed.RemoteDataset(connection(server.address), **options)
                timed((len(batch["index"]) for batch in streams[name]), most=min(most, streams[name].n_cells))
            rate = timed((len(batch["index"]) for batch in streams[name]), most=most)["cells_per_second"]
            check_transport(streams[name])
            print(json.dumps({"cells_per_second": rate}), flush=True)


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
