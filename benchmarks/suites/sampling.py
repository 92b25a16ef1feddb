"""Orders and preprocessing, against raw shuffled batches; and how well the default shuffle mixes."""

import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, alternate, ratio, trial
from benchmarks.markdown import grid, median_of, spread, times
from benchmarks.suites.variants import shares, warm

LENGTH, BINS = 2_048, 51
TOKENS = ("gene tokens", "gene tokens, 51 bins", "rank tokens")
ORDERS = {
    "shuffle": ("Shuffle", 64, 16_384),
    "sequential": ("Sequential",),
    "balanced": ("Weighted", "cell_type"),
    "grouped": ("Grouped", ["cell_type", "donor"], 64),
}


def binned(counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """scGPT's bins for one cell's non-zero values."""
    edges = np.quantile(counts, np.linspace(0, 1, BINS - 1))
    through, under = np.digitize(counts, edges), np.digitize(counts, edges, right=True)
    return np.ceil(through - random.random(len(counts)) * (through - under))


def per_cell(medians: np.ndarray | None, bins: bool = False) -> Callable[[Any], Any]:
    """The tokenisers as one writes them with NumPy, on the same stream."""

    def tokenise(batch: Any) -> Any:
        x = batch["X"]
        ids, mask = np.zeros((x.shape[0], LENGTH), np.int64), np.zeros((x.shape[0], LENGTH), np.bool_)
        values = np.zeros((x.shape[0], LENGTH), np.float32) if medians is None else None
        for row in range(x.shape[0]):
            genes, counts = x.indices[x.indptr[row] : x.indptr[row + 1]], x.data[x.indptr[row] : x.indptr[row + 1]]
            if medians is not None:
                genes = genes[np.argsort(-counts / medians[genes])[:LENGTH]]
            else:
                found = binned(counts, random) if bins and len(counts) else counts
                if len(genes) > LENGTH:
                    kept = np.sort(np.argpartition(-counts, LENGTH)[:LENGTH])
                    genes, found = genes[kept], found[kept]
                values[row, : len(genes)] = found
            ids[row, : len(genes)], mask[row, : len(genes)] = vocab[genes], True
        return {"index": batch["index"], "gene_ids": ids, "values": values, "mask": mask}

    vocab, random = np.arange(data.GENES) + 1, np.random.default_rng(0)
    return tokenise


def run() -> Figures:
    with cellfeed.local(data.plain()) as server:
        address, genes = server.address, cellfeed.connect(server.address).var()["feed_gene"].to_pylist()
        medians = np.random.default_rng(0).uniform(0.5, 5, len(genes))
        vocab = ["<pad>", *genes]
        ranks = cellfeed.RankTokens(vocab, dict(zip(genes, medians, strict=True)))
        slow = {"epochs": 1, "most": 100_000}
        cases = {
            "raw": warm(address),
            "normalised": warm(address, preprocess=[cellfeed.Normalize(), cellfeed.Log1p()]),
            "balanced": warm(address, order=cellfeed.Weighted("cell_type")),
            "grouped": warm(address, order=cellfeed.Grouped(["cell_type", "donor"], 64)),
            "gene tokens": warm(address, **slow, preprocess=[cellfeed.GeneTokens(vocab, max_length=LENGTH)]),
            "gene tokens, per-cell NumPy": warm(address, **slow, layout="scipy", transform=per_cell(None)),
            "gene tokens, 51 bins": warm(
                address, **slow, preprocess=[cellfeed.GeneTokens(vocab, max_length=LENGTH, bins=BINS)]
            ),
            "gene tokens, 51 bins, per-cell NumPy": warm(
                address, **slow, layout="scipy", transform=per_cell(None, bins=True)
            ),
            "rank tokens": warm(address, **slow, preprocess=[ranks]),
            "rank tokens, per-cell NumPy": warm(address, **slow, layout="scipy", transform=per_cell(medians)),
        }
        found = shares(alternate(cases), "raw")
        command = [sys.executable, "-m", "cellfeed", "audit", address, "--batch-size=64", "--label=plate", "--json"]
        mixing = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["labels"]["plate"]
    tenth = {"memory": data.packed_bytes() // 10}
    cold = {name: trial("ours", path=data.plain(), server=tenth, order=order) for name, order in ORDERS.items()}
    return {
        "warm": found,
        "over_numpy": {name: ratio(found, name, f"{name}, per-cell NumPy") for name in TOKENS},
        "plate_entropy": {key: round(mixing[key], 4) for key in ("entropy", "true_shuffle_entropy", "entropy_ratio")},
        "first_epoch_with_a_tenth_cached": alternate(cold, 3),
    }


def table(figures: Figures) -> list[str]:
    cases, gains, small = figures["warm"], figures["over_numpy"], figures["first_epoch_with_a_tenth_cached"]
    rows = [
        [name, spread(case), f"{case['share']:.0%}", times(gains[name]) if name in gains else ""]
        for name, case in cases.items()
    ]
    return [
        grid(["Case", "Cells/s", "Share of the first", "Over per-cell NumPy"], rows),
        f"{median_of(cases)} At batch 64, the default shuffle's plate entropy is "
        f"{figures['plate_entropy']['entropy_ratio']:.1%} of a true shuffle's.",
        grid(["First epoch, over the socket", "Cells/s"], ([name, spread(case)] for name, case in small.items())),
        median_of(small),
    ]
