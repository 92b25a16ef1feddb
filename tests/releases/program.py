"""A user's program, as it would be written against each release. It prints what it saw.

`program.py run RELEASE ADDRESS` streams; `program.py resume RELEASE ADDRESS FILE` opens the states and records of such
a run; `program.py read ADDRESS QUERIES` reads datasets whole; `program.py surface` lists the public names.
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

# ---- The upgrade steps of CHANGELOG.md. Nothing below them may ask which client it runs on. ----

UPGRADED = "allow" in inspect.signature(RemoteDataset).parameters
STATS_OPTIONS = {"measured_only": False} if UPGRADED else {}
FINDINGS = "findings" if UPGRADED else "warnings"


def split_by_cell(name, parts):
    return Split(name, parts, "feed_cell") if UPGRADED else Split(name, parts)


def allowed(options):
    """An integer column has missing values, or controls must not obey the filter's term on another column."""
    codes = ["missing_numbers"] if "age" in options.get("obs", ()) else []
    if isinstance(options.get("order"), Grouped) and options.get("where") == "score > 0.3":
        codes.append("unfiltered_controls")
    return {"allow": codes} if UPGRADED else {}


def as_if_alone(ids):
    """A list of ids now only selects cells."""
    return dict.fromkeys(ids) if UPGRADED else ids


def earlier_sources(options, state):
    """A folder now serves every format in it."""
    if UPGRADED and options.get("dataset") == "mixed":
        return {"sources": state.get("sources", as_if_alone(["a.h5ad"]))}
    return {}


def is_random(options):
    """From a record, `Mask` and `Thin` are now left out, and other steps draw by the cell."""
    return any(
        type(step).__name__ in ("Mask", "Thin", "OneHot")
        or getattr(step, "bins", None)
        or getattr(step, "keep", "") == "random"
        for step in options.get("preprocess", ())
    )


# ---- The program. ----

GENES = [f"g{i:05}" for i in range(40)]
VOCAB = ["<pad>", "<cls>", "<eos>", *GENES]
MEDIANS = {gene: 1 + i % 7 / 3 for i, gene in enumerate(GENES)}
HALVES = {"a": 0.5, "b": 0.5}
STEPS, SAVED_AFTER = 30, 2


def first_streams():
    return {
        "shuffle": {
            "obs": ["kind", "depth", "score", "age", "dose", "call", "feed_source", "feed_total", "feed_detected"]
        },
        "small windows": {"order": Shuffle(4, 16), "seed": 2**63 + 1, "rank": 1, "world_size": 3},
        "uniform": {"order": Shuffle(1), "where": "depth > 200 and kind != 'NK'", "drop_last": True},
        "listed": {"order": Sequential(), "rows": list(range(150, 10, -3))},
        "endless": {"repeat": True, "where": "feed_total > 10"},
        "split by cell": {"split": split_by_cell("a", HALVES)},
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
        "controls": {
            "order": Grouped("donor", 4, Controls("depth < 300", "kind", "drop")),
            "split": split_by_cell("a", HALVES),
        },
        "controls beside a filter": {
            "order": Grouped("donor", 4, Controls("depth < 300 and score > 0.1")),
            "where": "depth >= 300 and score > 0.1",
        },
        "controls that the filter leaves out": {
            "order": Grouped("kind", 4, Controls("depth < 300")),
            "where": "score > 0.3",
        },
        "before growth": {"dataset": "young", "split": split_by_cell("a", HALVES), "obs": ["kind", "feed_source"]},
        "mixed folder": {"dataset": "mixed", "obs": ["feed_source"]},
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


def second_streams():
    from cellfeed import Mask, Thin

    masking = [*VOCAB, "<mask>"]
    pairs = {"a": [("T", "D1"), ("T", "D2"), ("T", "D3"), ("B", "D1")], "b": "rest"}
    return first_streams() | {
        "some sources": {"sources": as_if_alone(["third", "second"]), "obs": ["kind", "call", "feed_source"]},
        "a split of some sources": {"sources": as_if_alone(["a.h5ad", "third"]), "split": split_by_cell("b", HALVES)},
        "a namesake": {"dataset": "grown", "sources": as_if_alone(["old/a.h5ad"]), "split": split_by_cell("a", HALVES)},
        "many sources": {
            "dataset": "many",
            "obs": ["donor", "feed_source"],
            "split": Split("a", HALVES, "feed_source"),
        },
        "mudata": {"dataset": "mudata", "modalities": ["prot"], "obs": ["site"]},
        "some proteins": {"dataset": "mudata", "modalities": {"prot": ["CD8", "CD4"]}},
        "proteins as X": {"dataset": "proteins", "modalities": ["prot", "rna"]},
        "feature types": {"dataset": "tenx", "modalities": ["Antibody Capture"]},
        "harmonised": {"dataset": "harmonised", "obs": ["cell_type", "species", "site"], "where": "site != 'north'"},
        "a harmonised split": {"dataset": "harmonised", "split": Split("a", HALVES, ["species", "cell_type"], seed=1)},
        "auto": {"order": Shuffle("auto")},
        "buckets": {"order": Shuffle(4, 64, bucket_by="feed_detected", bucket_size=16)},
        "mixture": {"order": Weighted("feed_source", {"a.h5ad": 1, "second": 2, "third": 1}, replace=False)},
        "balanced walks": {"order": Weighted("kind", cells=120, replace=False)},
        "split by columns": {"split": Split("a", HALVES, ["kind", "donor"])},
        "split by listed pairs": {"split": Split("a", pairs, ["kind", "donor"])},
        "split with missing values": {"split": Split("b", HALVES, "age", missing="b")},
        "split by cell name": {"split": Split("a", HALVES, "feed_name", seed=4)},
        "quality": {"where": "share('g0000*') < 0.3 and feed_detected >= 8"},
        "thinned": {"preprocess": [Thin(fraction=0.5), Normalize(100), Log1p()]},
        "thinned to a total": {"preprocess": [Thin(total=15)], "seed": 5},
        "masked": {"preprocess": [GeneTokens(masking, max_length=9), Mask(0.4, random=0.2, unchanged=0.2)]},
        "masked values": {"preprocess": [GeneTokens(VOCAB, max_length=20, padding="max_length"), Mask(on="values")]},
        "packed": {"preprocess": [RankTokens(VOCAB, MEDIANS, padding="packed")]},
        "per cell": {"preprocess": [GeneTokens(VOCAB, max_length=6, keep="random", bins=9, per_cell=True)]},
    }


STREAMS = {"dde80ec": first_streams, "16db584": second_streams}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    value = value.toarray() if hasattr(value, "toarray") else value
    return [str(value.dtype), str(value.tolist())] if isinstance(value, np.ndarray) else value


def taken(batches, steps=STEPS):
    return [plain(batch) for batch in islice(batches, steps)]


def stream(address, options, state=None):
    given = {"dataset": "cells", **options, **allowed(options), **earlier_sources(options, state or {})}
    return RemoteDataset(address, batch_size=8, layout="scipy", **given)


def run(release, address):
    found = {"streams": {}, "stored": {}}
    for name, options in STREAMS[release]().items():
        cells = stream(address, options)
        cells.set_epoch(3)
        batches = iter(cells)
        head = taken(batches, SAVED_AFTER)
        found["stored"][name] = {"state": cells.state_dict(), "record": cells.provenance()}
        rest = taken(batches)
        found["streams"][name] = {"head": head, "rest": rest, "genes": cells.genes, "categories": cells.categories}
    client = cellfeed.connect(address)
    assert isinstance(client.describe("cells")[FINDINGS], list)
    tables = client.obs("cells", where="depth > 500"), client.var("cells"), client.gene_stats("cells", **STATS_OPTIONS)
    found["tables"] = [table.to_pydict() for table in tables]
    found["datasets"] = [entry for entry in client.datasets() if entry["name"] != "mixed"]
    return found


def from_record(address, options, record):
    given = {**allowed(options), **earlier_sources(options, {})}
    cells = RemoteDataset.from_provenance(address, record, options.get("dataset", "cells"), **given)
    batches = [plain(batch["index"] if is_random(options) else batch) for batch in islice(cells, 2)]
    return {"genes": cells.genes, "categories": cells.categories, "batches": batches}


def resume(release, address, file):
    stored, found = json.loads(Path(file).read_text()), {}
    for name, options in STREAMS[release]().items():
        state, record = stored[name]["state"], stored[name]["record"]
        cells = stream(address, options, state)
        cells.load_state_dict(state)
        found[name] = {"rest": taken(cells), "from the record": from_record(address, options, record)}
    return found


def read(address, queries):
    """Each dataset whole. `queries` is JSON: for each dataset its options, where `texts` lists columns of `Text`."""
    found = {}
    for name, options in json.loads(queries).items():
        options["obs"] = [*options.get("obs", ()), *map(Text, options.pop("texts", ()))]
        cells = RemoteDataset(address, name, batch_size=1000, order=Sequential(), layout="scipy", **options)
        found[name] = [plain(batch) for batch in cells]
    return found


def surface():
    """Each public callable's parameters, and each command's flags."""
    from cellfeed._cli import cellfeed as command
    from cellfeed._client import Client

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
    return found


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    result = {"run": run, "resume": resume, "read": read, "surface": surface}[mode](*arguments)
    json.dump({"client": cellfeed.__file__, "result": result}, sys.stdout)
