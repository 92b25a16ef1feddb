"""What buckets and packing save a transformer on real counts, and what they, Mask and Thin cost the stream."""

import time
from functools import partial
from itertools import islice
from typing import Any

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, ratio
from benchmarks.markdown import grid, rate, times

PLAIN = "padded to the longest"
SHAPES = {PLAIN: {}, "buckets of 32": {"bucketed": True}, "packed": {"packed": True}}
TRAINED_ONE_IN, STREAMED_BATCHES, TURNS = 8, 128, 5


def real_tokens(batch: Any) -> int:
    return int(batch["mask"].sum() if "mask" in batch else batch["cu_seqlens"][-1])


def model_rates(address: str, vocab: list[str]) -> Figures:
    """The cases take turns step by step, on batches spread evenly from an epoch's smallest to its largest."""
    import torch

    from examples import masked_genes as example

    torch.set_num_threads(1)  # Two wait for each other at every small operation when anything else wants a core.
    model = example.MaskedGeneModel(len(vocab))
    train = partial(example.train, model, torch.optim.Adam(model.parameters()))
    epochs = {
        name: sorted(example.masked_cells(address, vocab, **shape), key=lambda batch: batch["gene_ids"].numel())
        for name, shape in SHAPES.items()
    }
    train([batches[0] for batches in epochs.values()])
    seconds, cells = dict.fromkeys(SHAPES, 0.0), dict.fromkeys(SHAPES, 0)
    for step in range(TRAINED_ONE_IN // 2, len(epochs[PLAIN]), TRAINED_ONE_IN):
        for name, batches in epochs.items():
            started = time.perf_counter()
            train([batches[step]])
            seconds[name] += time.perf_counter() - started
            cells[name] += len(batches[step]["index"])
    return {
        name: {
            "padding": round(1 - sum(map(real_tokens, batches)) / sum(b["gene_ids"].numel() for b in batches), 4),
            "cells_per_second": round(cells[name] / seconds[name], 1),
        }
        for name, batches in epochs.items()
    }


def stream_rates(address: str, vocab: list[str]) -> Figures:
    """Real tokens a second. The cases take short turns, each of several epochs."""
    from examples.masked_genes import BATCH, BINS, LENGTH

    tokens = partial(cellfeed.GeneTokens, vocab, max_length=LENGTH, keep="random", bins=BINS, cls="<cls>")
    stream = partial(cellfeed.RemoteDataset, address, batch_size=BATCH, repeat=True)
    streams = {
        PLAIN: stream(preprocess=[tokens()]),
        "buckets of 32": stream(
            preprocess=[tokens()], order=cellfeed.Shuffle(bucket_by="feed_detected", bucket_size=BATCH)
        ),
        "packed": stream(preprocess=[tokens(padding="packed")]),
        'padded, with `Mask(on="values")`': stream(preprocess=[tokens(), cellfeed.Mask(on="values")]),
        "padded, after `Thin(0.5)`": stream(preprocess=[cellfeed.Thin(0.5), tokens()]),
    }
    first = {name: sum(map(real_tokens, islice(cells, STREAMED_BATCHES))) for name, cells in streams.items()}
    seconds = dict.fromkeys(streams, 0.0)
    for _ in range(TURNS):
        for name, cells in streams.items():
            started = time.perf_counter()
            for _ in islice(cells, STREAMED_BATCHES):
                pass
            seconds[name] += time.perf_counter() - started
    return {name: round(first[name] * TURNS / seconds[name]) for name in streams}


def run() -> Figures:
    if not data.REAL_COUNTS.exists():
        return {"skipped": f"`../shared/data/{data.REAL_COUNTS.name}` was absent."}
    from examples.masked_genes import vocabulary

    with cellfeed.local(data.REAL_COUNTS) as server:
        vocab = vocabulary(server.address)
        return {"tokens_per_second": stream_rates(server.address, vocab), "model": model_rates(server.address, vocab)}


def table(figures: Figures) -> list[str]:
    model, streams = figures["model"], figures["tokens_per_second"]
    trained = (
        [name, f"{case['padding']:.1%}", rate(case["cells_per_second"]), times(ratio(model, name, PLAIN))]
        for name, case in model.items()
    )
    streamed = ([name, f"{tokens / 1e6:.0f}M", f"{tokens / streams[PLAIN]:.0%}"] for name, tokens in streams.items())
    return [
        grid(["The model", "Padding", "Cells/s", "Over the first"], trained),
        grid(["The stream alone", "Real tokens/s", "Share of the first"], streamed),
    ]
