"""Random corpora and jobs, through the public client, against a plain model of the dataset in pandas.

A seed decides a whole story: the files and their formats, each job's options, and what is added while it runs.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cellfeed
from cellfeed import Grouped, RemoteDataset, Sequential, Shuffle, Split, Weighted
from tests.server.sources.gene_major_writers import write_loom, write_market
from tests.server.sources.writers import WRITERS
from tests.support import Server, dense, flat, labels, write_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNA, PROTEINS = "Gene Expression", "Antibody Capture"
# Every source has the core genes, so that none is refused for measuring too few. CD4 is a protein too.
CORE = ["TP53", "CD4", "ACTB", "MYC", "GAPDH", "XIST", "KRAS", "EGFR", "SOX2", "B2M"]
GENES = [*CORE, "NANOG", "ALB", "INS", "VIM"]
PANEL = ["CD8", "CD4", "IgG"]
FILTERS = {
    "": lambda obs: obs["feed_name"].notna(),
    "kind == 'T' or kind == None": lambda obs: obs["kind"].isna() | (obs["kind"] == "T"),
    "feed_total > 25": lambda obs: obs["feed_total"] > 25,
}
SPLITS = [
    {"parts": {"train": 0.6, "val": 0.4}, "by": "feed_name"},
    {"parts": {"train": 0.5, "val": 0.5}, "by": "feed_cell", "seed": 3},
]
ORDERS = [Sequential(), Shuffle(), Shuffle(3, 16), Weighted("feed_source", cells=50), Grouped("feed_source", 2)]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def some(random, choices, least=1):
    """At least so many, in a random order."""
    count = random.integers(least, len(choices) + 1)
    return [choices[number] for number in random.permutation(len(choices))[:count]]


# The files


@dataclass(frozen=True)
class Written:
    """What one source holds. Each table has a row for each cell, under its name."""

    id: str
    rna: pd.DataFrame
    proteins: pd.DataFrame | None
    kind: pd.Series | None


def as_anndata(table, kind=None):
    obs = pd.DataFrame(index=table.index)
    if kind is not None:
        obs = obs.assign(kind=pd.Categorical(kind), depth=1)
    return anndata.AnnData(sparse.csr_matrix(table.to_numpy()), obs, pd.DataFrame(index=table.columns))


def side_by_side(sample):
    """Genes and proteins in one matrix, as Cell Ranger has them, and each column's feature type."""
    types = [RNA] * sample.rna.shape[1] + [PROTEINS] * sample.proteins.shape[1]
    return as_anndata(pd.concat([sample.rna, sample.proteins], axis=1)), types


def write_anndata(kind):
    return lambda sample, path: WRITERS[kind](as_anndata(sample.rna, sample.kind), path)


def write_10x(sample, path):
    cells, types = side_by_side(sample)
    WRITERS["10x-v3"](cells, path)
    with h5py.File(path, "a") as file:
        del file["matrix/features/feature_type"]
        file["matrix/features/feature_type"] = np.array(types, "S")


def write_matrix_market(sample, path):
    cells, types = side_by_side(sample)
    features = [f"{name}\t{name}\t{kind}" for name, kind in zip(cells.var_names, types, strict=True)]
    write_market(path.parent, cells, features=features)


def write_mudata(sample, path):
    import mudata

    data = mudata.MuData({PROTEINS: as_anndata(sample.proteins), "rna": as_anndata(sample.rna, sample.kind)})
    data.write_h5mu(path)


@dataclass(frozen=True)
class Format:
    suffix: str
    write: Callable
    types: tuple = ("int32", "uint16", "int64", "float32", "float64")
    has_labels: bool = True
    has_proteins: bool = False


LABELLED = [
    Format(".h5ad", write_anndata("h5ad")),
    Format(".h5ad", write_anndata("h5ad-csc")),
    Format(".h5ad", write_anndata("h5ad-dense-chunked")),
    Format(".zarr", write_anndata("zarr2")),
    Format(".loom", lambda sample, path: write_loom(path, as_anndata(sample.rna, sample.kind))),
    Format(".h5mu", write_mudata, has_proteins=True),
]
FORMATS = [
    *LABELLED,
    Format(".h5", write_10x, ("int32",), has_labels=False, has_proteins=True),
    Format("/matrix.mtx.gz", write_matrix_market, ("int32",), has_labels=False, has_proteins=True),
]


def draw_counts(random, cells, features, dtype):
    values = random.geometric(0.2, (len(cells), len(features))) * (random.random((len(cells), len(features))) < 0.5)
    values = values.astype(dtype)
    values[random.integers(len(cells)), 0] = 60_000
    if values.dtype.kind == "f" and random.random() < 0.5:
        values[:, 1] *= 0.75  # As after the removal of ambient RNA.
    return pd.DataFrame(values, cells, features)


class Corpus:
    """A folder that a server serves under the folder's name, and the samples that have been written to it."""

    def __init__(self, server, folder, seed):
        self.server = server
        self.folder = folder
        self.random = np.random.default_rng(seed)
        self.samples = []
        self.parts = [pd.Series(dtype=object) for _ in SPLITS]
        self.add("m", pick(self.random, LABELLED), GENES)
        for _ in range(self.random.integers(1, 3)):
            self.add(pick(self.random, ["f", "m/deep", "t"]), pick(self.random, FORMATS), self.draw_genes())
        self.reload()

    def draw_genes(self):
        return pick(self.random, [GENES, GENES, GENES[::-1], [*CORE, *some(self.random, GENES[len(CORE) :])]])

    def add(self, folder, form, genes, panel=PANEL, kinds=("T", "B")):
        """Files in different folders have one name, if they have one format."""
        number = len(self.samples)
        place = Path(folder, f"cells{form.suffix}")
        if any(sample.id.startswith(f"{folder}/cells") for sample in self.samples):
            place = Path(folder, f"more{number}{form.suffix}")
        cells = pd.Index([f"s{number}_{cell}" for cell in range(self.random.integers(15, 40))], dtype=object)
        dtype = pick(self.random, form.types)
        sample = Written(
            id=str(place),
            rna=draw_counts(self.random, cells, genes, dtype),
            proteins=draw_counts(self.random, cells, panel, dtype) if form.has_proteins else None,
            kind=pd.Series(self.random.permutation(np.resize(kinds, len(cells))), cells) if form.has_labels else None,
        )
        (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        form.write(sample, self.folder / place)
        self.samples.append(sample)

    def grow(self, new_gene=False):
        """Adds a file before, between or after the others. A new gene, protein or label may sort ahead of theirs."""
        random = self.random
        new = f"{pick(random, 'AMZ')}A{len(self.samples)}"
        genes = [*self.draw_genes(), new] if new_gene or random.random() < 0.6 else self.draw_genes()
        panel = pick(random, [PANEL, PANEL[::-1], [*PANEL[1:], new]])
        kinds = pick(random, [("T", "B"), ("T", new)])
        self.add(pick(random, ["a", "h", "p/deep", "z"]), pick(random, FORMATS), genes, panel, kinds)
        self.reload()

    def reload(self):
        self.server.reload({self.folder.name: {"paths": [self.folder], "ids": "path"}})
        self.model = Expected.of(self.samples)

    def part_of_each_cell(self, number):
        """The model cannot hash. So it asks, and checks that each cell has one part and has never had another."""
        client = cellfeed.connect(self.server.address)
        found = []
        for part in SPLITS[number]["parts"]:
            table = client.obs(self.folder.name, ["feed_name"], split=Split(part, **SPLITS[number]))
            found.append(pd.Series(part, table["feed_name"].to_pylist()))
        parts, earlier = pd.concat(found), self.parts[number]
        assert sorted(parts.index) == sorted(self.model.obs["feed_name"])
        assert parts[earlier.index].tolist() == earlier.tolist()
        self.parts[number] = parts
        return parts


# The model


def joined(tables):
    """Identical lists of features keep their order. Otherwise all are sorted, with zeros where one is lacking."""
    table = pd.concat([table.astype(float) for table in tables]).fillna(0)
    identical = all(list(one.columns) == list(tables[0].columns) for one in tables)
    return table if identical else table.sort_index(axis=1)


@dataclass(frozen=True)
class Expected:
    """A dataset as it is served at one time. Each table has the dataset's rows, in order."""

    samples: list
    obs: pd.DataFrame
    rna: pd.DataFrame
    proteins: pd.DataFrame | None

    @staticmethod
    def of(samples):
        samples = sorted(samples, key=lambda sample: sample.id)
        rna = joined([sample.rna for sample in samples])
        obs = pd.DataFrame({"feed_name": rna.index, "feed_total": rna.sum(axis=1)})
        obs["feed_source"] = [sample.id for sample in samples for _ in sample.rna.index]
        obs["kind"] = pd.concat([sample.kind for sample in samples if sample.kind is not None])
        panels = [sample.proteins for sample in samples if sample.proteins is not None]
        proteins = joined(panels) if panels else None
        obs["has_proteins"] = obs.index.isin(proteins.index if panels else [])
        return Expected(samples, obs, rna, proteins.reindex(rna.index, fill_value=0) if panels else None)

    @property
    def ids(self):
        return [sample.id for sample in self.samples]

    def check_names(self, cells, options):
        assert cells.genes == options.get("genes", list(self.rna.columns))
        assert cells.categories["kind"] == sorted(self.obs["kind"].dropna().unique())
        assert cells.categories["feed_source"] == self.ids
        if "modalities" in options:
            assert cells.features[PROTEINS] == list(self.proteins.columns)

    def check_batch(self, cells, batch):
        rows = np.asarray(batch["index"])
        obs = self.obs.iloc[rows]
        assert batch["obs"]["feed_name"] == obs["feed_name"].tolist()
        assert labels(cells, batch, "feed_source") == obs["feed_source"].tolist()
        assert labels(cells, batch, "kind") == [None if pd.isna(kind) else kind for kind in obs["kind"]]
        np.testing.assert_array_equal(dense(batch["X"]), self.rna[cells.genes].to_numpy()[rows])
        if cells.features:
            np.testing.assert_array_equal(dense(batch["modalities"][PROTEINS]), self.proteins.to_numpy()[rows])
            np.testing.assert_array_equal(batch["present"][PROTEINS], obs["has_proteins"])

    def check_epoch(self, rows, order, selected):
        if isinstance(order, Sequential):
            assert rows == selected
        elif isinstance(order, Shuffle):
            assert sorted(rows) == selected
        elif isinstance(order, Weighted):
            assert len(rows) == order.cells
            assert set(rows) <= set(selected)
        else:
            sets = self.obs["feed_source"].to_numpy()[rows].reshape(-1, order.size)
            assert (sets == sets[:, :1]).all()
            assert sorted(set(rows)) == selected
            assert len(rows) - len(selected) == (self.obs["feed_source"].iloc[selected].value_counts() % 2).sum()


# The jobs


def every_matrix(model):
    """The options that stream the proteins too, if there are any. Their panels may differ."""
    return {} if model.proteins is None else {"modalities": [PROTEINS], "allow": ["unmeasured_features"]}


def draw_selection(corpus):
    """Options that select cells, and the rows that they leave."""
    random, obs = corpus.random, corpus.model.obs
    where = pick(random, list(FILTERS))
    options = {"where": where or None}
    chosen = FILTERS[where](obs)
    if random.random() < 0.5:
        options["sources"] = some(random, corpus.model.ids)
        chosen &= obs["feed_source"].isin(options["sources"])
    if random.random() < 0.5:
        number, part = random.integers(len(SPLITS)), pick(random, ["train", "val"])
        options["split"] = Split(part, **SPLITS[number])
        chosen &= corpus.part_of_each_cell(number)[obs.index] == part
    if chosen.sum() < 12:
        return draw_selection(corpus)
    return options, np.flatnonzero(chosen).tolist()


def draw_form(random, model):
    """Options that say what comes of each cell, and in which order."""
    options = {
        "order": pick(random, ORDERS),
        "seed": int(random.integers(100)),
        "layout": pick(random, ["scipy", "numpy"]),
        "dtype": pick(random, ["float32", "stored"]),
    }
    if random.random() < 0.4:
        others = [gene for gene in model.rna.columns if gene not in CORE]
        genes = some(random, CORE, 4) + some(random, others)[:3]
        options["genes"] = some(random, genes, len(genes))
    if random.random() < 0.7:
        options |= every_matrix(model)
    return options


class Job:
    """The ranks of one job, which are checked against the model of the time at which the job first began."""

    def __init__(self, corpus, model, options, world=1, batch_size=16):
        self.model = model
        connection = cellfeed.Connection(corpus.server.address, prefetch=0)
        shared = {"batch_size": batch_size, "world_size": world, "allow_empty": True, **options}
        shared["obs"] = ["kind", "feed_source", cellfeed.Text("feed_name")]
        self.ranks = [RemoteDataset(connection, corpus.folder.name, rank=rank, **shared) for rank in range(world)]
        for rank in self.ranks:
            model.check_names(rank, options)

    def steps(self):
        """One pass: for each step, the rows of all ranks."""
        for batches in zip(*self.ranks, strict=True):
            for rank, batch in zip(self.ranks, batches, strict=True):
                self.model.check_batch(rank, batch)
            yield flat(batches)

    def one_pass(self):
        return rows_of(self.steps())


def rows_of(steps):
    return [row for step in steps for row in step]


def check_reading(corpus, model, rows, sources):
    """Rows that a job gave before the dataset grew."""
    client, name = cellfeed.connect(corpus.server.address), corpus.folder.name
    cells = client.read(name, rows=rows, sources=sources, obs=["kind"])
    assert list(cells.obs_names) == model.obs["feed_name"].iloc[rows].tolist()
    assert list(cells.var_names) == list(model.rna.columns)
    np.testing.assert_array_equal(dense(cells.X), model.rna.iloc[rows])
    try:
        unpinned = client.read(name, rows=rows, obs=["kind"])
    except cellfeed.Error as error:
        assert "renumbered_rows" in str(error)
    else:
        assert list(unpinned.obs_names) == list(cells.obs_names)


@pytest.fixture(scope="module", params=["RAM", "disk"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_files(folder / "first", [5])
    options = {"cache_dir": folder / "cache"} if request.param == "disk" else {}
    with Server(datasets={"first": {"paths": [folder / "first"]}}, **options) as server:
        yield server


def new_corpus(server, tmp_path, seed):
    """The two servers get different stories."""
    return Corpus(server, tmp_path / f"corpus{seed}", [seed, "cache_dir" in server.options])


def forget_what_is_in_memory(server):
    """With a disk cache, so that rows then come from there."""
    if "cache_dir" in server.options:
        server.kill()
        server.start()


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_jobs_get_the_models_cells_through_growth_and_resuming(server, tmp_path, seed):
    corpus = new_corpus(server, tmp_path, seed)
    random = corpus.random
    for turn in range(3):
        model = corpus.model
        selection, selected = draw_selection(corpus)
        options = selection | draw_form(random, model)
        alone = Job(corpus, model, options)
        epochs = [alone.one_pass(), alone.one_pass()]
        for rows in epochs:
            model.check_epoch(rows, options["order"], selected)

        running = Job(corpus, model, options, world=pick(random, [1, 2]), batch_size=pick(random, [2, 4]))
        steps = running.steps()
        head = rows_of(islice(steps, random.integers(1, len(running.ranks[0]))))
        state = json.loads(json.dumps(running.ranks[-1].state_dict()))
        corpus.grow()
        assert [head + rows_of(steps), running.one_pass()] == epochs

        if turn == 0:
            forget_what_is_in_memory(server)
        kept = options | {"sources": state["sources"]}
        resumed = Job(corpus, model, kept, world=pick(random, [1, 3]), batch_size=pick(random, [6, 10]))
        for rank in resumed.ranks:
            rank.load_state_dict(state)
        assert [head + resumed.one_pass(), resumed.one_pass()] == epochs
        check_reading(corpus, model, list(dict.fromkeys(head)), state["sources"])

    everything = Job(corpus, corpus.model, {"order": Sequential(), "layout": "scipy", **every_matrix(corpus.model)})
    assert everything.one_pass() == list(range(len(corpus.model.obs)))


@pytest.mark.parametrize("seed", [20, 21])
def test_after_growth_no_cached_row_is_read_from_its_source_again(server, tmp_path, seed):
    def bytes_read():
        return server.counters()["source_bytes"]

    corpus = new_corpus(server, tmp_path, seed)
    old = corpus.model
    options = {"layout": "scipy", **every_matrix(old)}
    running = Job(corpus, old, options)
    running.one_pass()
    before = bytes_read()
    corpus.grow(new_gene=True)
    assert bytes_read() >= before > 0
    forget_what_is_in_memory(server)

    before = bytes_read()
    running.one_pass()
    assert bytes_read() == before
    Job(corpus, corpus.model, options | {"sources": old.ids}).one_pass()
    assert bytes_read() == before
    Job(corpus, corpus.model, options | {"sources": [corpus.samples[-1].id]}).one_pass()
    assert bytes_read() > before

    before = bytes_read()
    assert sorted(Job(corpus, corpus.model, options).one_pass()) == list(range(len(corpus.model.obs)))
    assert bytes_read() == before
