"""A user's program, written against the first release. It runs on any release's client, and prints what it saw.

`program.py run ADDRESS...` streams; `program.py resume FILE ADDRESS...` opens the states and records of such a run;
`program.py surface` lists the public names.
"""

import inspect
import json
import sys
from itertools import islice
from pathlib import Path

import click
import numpy as np

import cellfeed
from cellfeed import (
    Controls,
    GeneTokens,
    Grouped,
    Labels,
    Log1p,
    Normalize,
    OneHot,
    RankTokens,
    RemoteDataset,
    Sequential,
    Shuffle,
    Split,
    Text,
    Weighted,
)

GENES = [f"g{i:05}" for i in range(40)]
VOCAB = ["<pad>", "<cls>", "<eos>", *GENES]
MEDIANS = {gene: 1 + i % 7 / 3 for i, gene in enumerate(GENES)}
HALVES = {"a": 0.5, "b": 0.5}
STREAMS = {
    "shuffle": {"obs": ["kind", "depth", "score", "age", "dose", "call", "feed_source", "feed_total", "feed_detected"]},
    "small windows": {"order": Shuffle(4, 16), "seed": 2**63 + 1, "rank": 1, "world_size": 3},
    "uniform": {"order": Shuffle(1), "where": "depth > 200 and kind != 'NK'", "drop_last": True},
    "listed": {"order": Sequential(), "rows": list(range(150, 10, -3))},
    "endless": {"repeat": True, "where": "feed_total > 10"},
    "split by cell": {"split": Split("a", HALVES)},
    "split by label": {"split": Split("b", HALVES, "donor", seed=1)},
    "split by number": {"split": Split("a", HALVES, "dose", seed=2)},
    "split by name": {"split": Split("a", {"a": ["D1", "D2", "D3"], "b": "rest"}, "donor")},
    "drawn": {"order": Weighted(cells=90)},
    "balanced": {"order": Weighted(["kind", "feed_source"])},
    "shares": {"order": Weighted("kind", {"T": 1, "B": 2, "NK": 0})},
    "shares of numbers": {"order": Weighted("dose", {0.1: 1, 0.5: 2, 3: 3, 10: 1})},
    "weighted": {"order": Weighted(weights="score")},
    "grouped": {"order": Grouped(["kind", "donor"], 4)},
    "whole sets": {"order": Grouped("donor", 4, short="drop"), "where": "depth < 900"},
    "controls": {"order": Grouped("donor", 4, Controls("depth < 300", "kind", "drop")), "split": Split("a", HALVES)},
    "fields": {
        "layers": ["spliced"],
        "obsm": ["pca"],
        "obs": ["feed_name", Text("dna"), Text("kind"), Labels("donor", {"D1": 5, "D2": 0}, unknown=9)],
    },
    "genes": {"genes": [*GENES[::-3], "absent"], "unknown_genes": "zero", "dtype": "stored"},
    "scaled": {"preprocess": [Normalize(100), Log1p()], "genes": GENES[:30]},
    "gene tokens": {"preprocess": [GeneTokens(VOCAB, max_length=6, cls="<cls>")]},
    "binned tokens": {"preprocess": [GeneTokens(VOCAB, max_length=6, keep="random", bins=9)], "seed": 3},
    "rank tokens 1": {"preprocess": [RankTokens(VOCAB, MEDIANS, version=1)]},
    "rank tokens 2": {"preprocess": [RankTokens(VOCAB, MEDIANS, max_length=8)]},
    "one-hot": {"layer": None, "preprocess": [OneHot("dna", 12)]},
}
STEPS, SAVED_AFTER = 30, 2


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    value = value.toarray() if hasattr(value, "toarray") else value
    return [str(value.dtype), str(value.tolist())] if isinstance(value, np.ndarray) else value


def taken(batches, steps=STEPS):
    return [plain(batch) for batch in islice(batches, steps)]


def stream(address, name):
    return RemoteDataset(address, "cells", batch_size=8, layout="scipy", **STREAMS[name])


def run(address):
    found = {"streams": {}, "stored": {}}
    for name in STREAMS:
        cells = stream(address, name)
        cells.set_epoch(3)
        batches = iter(cells)
        head = taken(batches, SAVED_AFTER)
        found["stored"][name] = {"state": cells.state_dict(), "record": cells.provenance()}
        found["streams"][name] = {"head": head, "rest": taken(batches), "categories": cells.categories}
    client = cellfeed.connect(address)
    tables = client.obs("cells", where="depth > 500"), client.var("cells"), client.gene_stats("cells")
    return {**found, "tables": [table.to_pydict() for table in tables], "datasets": client.datasets()}


def resume(address, stored):
    found = {}
    for name, saved in stored.items():
        cells = stream(address, name)
        cells.load_state_dict(saved["state"])
        other = RemoteDataset.from_provenance(address, saved["record"], "cells")
        found[name] = {"rest": taken(cells), "from the record": taken(other, 2)}
    return found


def surface():
    """Each public callable's parameters, each command's flags, and each field and call of the protocol."""
    from cellfeed._cli import cellfeed as command
    from cellfeed._client import Client
    from cellfeed_proto.v1 import feed_pb2

    owners = {name: getattr(cellfeed, name) for name in cellfeed.__all__ if name != "Error"}
    for kind in (RemoteDataset, Client):
        owners |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
    found = list(owners)
    for name, owner in owners.items():
        for place, parameter in enumerate(inspect.signature(owner).parameters.values() if callable(owner) else ()):
            where = place if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name
            found.append(f"{name}({where}: {parameter.name})")
    context = click.Context(command)
    for name in command.list_commands(context):
        found += [f"{name} {flag}" for option in command.get_command(context, name).params for flag in option.opts]
    messages = list(feed_pb2.DESCRIPTOR.message_types_by_name.values())
    for message in messages:
        messages += message.nested_types
        found += [f"{field.full_name} = {field.number}, type {field.type}" for field in message.fields]
    return found + [method.full_name for method in feed_pb2.DESCRIPTOR.services_by_name["Feed"].methods]


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    if mode == "resume":
        result = resume(arguments[1:], json.loads(Path(arguments[0]).read_text()))
    else:
        result = run(arguments) if mode == "run" else surface()
    json.dump({"client": cellfeed.__file__, "result": result}, sys.stdout)
