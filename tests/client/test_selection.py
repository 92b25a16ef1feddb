"""One selection for every call: `sources`, `where`, `rows` and `split`. A cell keeps its row, genes, labels and id."""

import gc
import json
import pickle
from itertools import islice

import anndata
import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed import Controls, Grouped, RemoteDataset, Split
from cellfeed._overlap import overlap
from tests.support import Server, flat, make_cells, run, whole, write_files

pytestmark = [pytest.mark.xdist_group("selection"), pytest.mark.filterwarnings("ignore::cellfeed.Warning")]
ANTIBODIES = "Antibody Capture"
HALVES = {"train": 0.5, "val": 0.5}
LIST, AS_A_FILTER = ["s3/m.h5ad", "s2/m.h5ad"], "feed_source != 's1/m.h5ad'"
RENUMBERED = r'(?s)sources=state\["sources"\].*renumbered_rows'


def add_file(path):
    """It has genes and labels that sort ahead of the others'."""
    make_cells(70, ["a0", "a1", "g00003"], seed=99, density=0.5, kind=pd.Categorical(["A"] * 70)).write_h5ad(path)


def write_cite_seq(path, seed, genes=20, **obs):
    names = [f"g{i:05}" for i in range(genes)] if isinstance(genes, int) else genes
    cells = make_cells(40, [*names, "CD3", "CD4"], seed=seed, density=0.5, **obs)
    cells.var["feature_types"] = ["Gene Expression"] * len(names) + [ANTIBODIES] * 2
    cells.write_h5ad(path)
    return cells


def job(server, **options):
    return RemoteDataset(server.address, **{"batch_size": 20, "layout": "numpy", "obs": ["feed_name"], **options})


def contents(batch):
    if isinstance(batch, dict):
        return {key: contents(value) for key, value in batch.items()}
    return np.asarray(batch).tolist()


def saved(cells):
    return json.loads(json.dumps(cells.state_dict()))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Three files of one name. Only the first has the first gene, and the label that sorts first."""
    folder = tmp_path_factory.mktemp("samples")
    parts = [make_cells(200, seed=seed, density=0.3) for seed in range(3)]
    parts[0].obs["kind"] = pd.Categorical(["A"] * 200)
    for number, part in enumerate(parts, 1):
        (folder / f"s{number}").mkdir()
        (part if number == 1 else part[:, 1:].copy()).write_h5ad(folder / f"s{number}" / "m.h5ad")
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split": Split("val", HALVES, "feed_cell")},
        {"rows": range(150, 450), "split": Split("val", HALVES, "donor")},
        {"order": Grouped("kind", 4, Controls("depth < 200"))},
    ],
    ids=["alone", "a split", "rows and a split", "controls"],
)
def test_a_list_of_sources_gives_what_a_filter_on_them_gives(samples, options):
    options = {"obs": ["kind", "feed_source", "feed_name"], **options}
    everything = job(samples, obs=options["obs"])
    listed, filtered = job(samples, sources=LIST, **options), job(samples, where=AS_A_FILTER, **options)
    assert (listed.genes, listed.categories) == (everything.genes, everything.categories)
    assert list(map(contents, listed)) == list(map(contents, filtered))
    assert min(flat(listed)) >= 200


def test_every_call_takes_the_same_selection(samples, tmp_path):
    client = cellfeed.connect(samples.address)
    chosen = {"sources": LIST, "where": "depth > 100", "rows": range(100, 550), "split": Split("val", HALVES, "donor")}
    rows = sorted(flat(job(samples, **chosen)))
    table = client.obs(columns=["depth"], split=chosen["split"]).to_pandas()
    assert rows == table.query("200 <= feed_index < 550 and depth > 100")["feed_index"].tolist()
    assert client.obs(**chosen)["feed_index"].to_pylist() == rows

    def answers(**selection):
        cells, means = client.read(**selection), client.aggregate(by="kind", **selection)
        tables = client.gene_stats(**selection), client.highly_variable_genes(flavor="seurat", **selection)
        frames = [cells.obs, cells.to_df(), means.obs, means.to_df(), *(table.to_pandas() for table in tables)]
        return [frame.to_csv() for frame in frames]

    assert answers(**chosen) == answers(rows=rows)
    assert client.var(sources=LIST).equals(client.var())

    np.savetxt(tmp_path / "rows.txt", chosen["rows"], "%d")
    flags = [*(f"--source={name}" for name in LIST), "--where=depth > 100", f"--rows={tmp_path / 'rows.txt'}"]
    flags += ["--split=val=0.5,train=0.5", "--split-by=donor", "--json"]
    audited = json.loads(run("audit", samples.address, *flags).stdout)
    assert (audited["cells"]["selected"], sorted(audited["gene_coverage"])) == (len(rows), sorted(LIST))
    assert json.loads(run("warm", samples.address, *flags).stdout)[0]["cells"] == len(rows)
    assert json.loads(run("bench", samples.address, "--seconds=0.01", *flags).stdout)["cells"]
    (tmp_path / "rows.txt").write_text("row\n1\n")
    assert "with no header" in run("warm", samples.address, *flags).stderr


def test_ids_with_no_marks_are_as_if_served_alone(samples):
    alone = job(samples, sources=dict.fromkeys(LIST), obs=["kind"])
    assert (alone.n_cells, len(alone.genes), alone.categories["kind"]) == (400, 59, ["B", "NK", "T"])
    assert sorted(flat(alone)) == list(range(400))
    assert set(saved(alone)["sources"]) == set(LIST) and all(saved(alone)["sources"].values())
    assert len(cellfeed.connect(samples.address).var(sources=saved(alone)["sources"])) == 59


@pytest.mark.parametrize(
    "sources",
    [
        {},
        {"served": {}},
        {"served": {"s1/m.h5ad": None}},
        {"served": {"s1/m.h5ad": None}, "selected": []},
        {"a": None, "b": "00"},
    ],
)
def test_a_damaged_state_is_no_selection(samples, sources):
    with pytest.raises(cellfeed.Error, match=r"sources.* is (wrong|empty)"):
        job(samples, sources=sources)


def test_ids_may_be_the_words_of_the_saved_form(tmp_path):
    write_files(tmp_path, [10, 20, 30])
    ids = ["served", "selected", "compressed"]
    sources = [{"path": tmp_path / f"part{number}.h5ad", "id": name} for number, name in enumerate(ids)]
    with Server(datasets={"d": {"sources": sources}}) as server:
        for listed in (None, ["selected"], ["compressed", "served"]):
            first = job(server, sources=listed)
            assert flat(job(server, sources=saved(first)["sources"])) == flat(first)


def test_a_job_with_a_list_outlasts_growth_and_its_state_alone_resumes_it(tmp_path):
    for seed, name in enumerate(["b.h5ad", "c.h5ad", "d.h5ad"]):
        write_cite_seq(tmp_path / name, seed)
    options = {
        "batch_size": 4,
        "obs": ["kind", "feed_source", "feed_name"],
        "modalities": [ANTIBODIES],
        "split": Split("train", HALVES, "feed_cell"),
        "order": Grouped("kind", 2, Controls("depth < 300")),
    }
    listed = ["d.h5ad", "c.h5ad"]
    with Server(tmp_path) as server:
        running = job(server, sources=listed, **options)
        expected = list(map(contents, running))
        running.set_epoch(0)
        list(islice(running, 3))
        state = saved(running)
        with pytest.raises(cellfeed.Error, match=r'the selection.*sources=state\["sources"\]'):
            job(server, **options).load_state_dict(state)

        write_cite_seq(tmp_path / "a.h5ad", 9, ["a0", *running.genes], kind=pd.Categorical(["A"] * 40))
        server.reload()
        running.set_epoch(0)
        assert list(map(contents, running)) == expected
        with pytest.raises(cellfeed.Error, match=r'3 sources and this dataset of 4.*sources=state\["sources"\]'):
            job(server, sources=listed, **options).load_state_dict(state)
        resumed = job(server, sources=state["sources"], **options)
        resumed.load_state_dict(state)
        assert saved(resumed) == state
        assert list(map(contents, resumed)) == expected[3:]


def test_rows_from_before_a_renumbering_are_the_same_cells_or_refused(tmp_path):
    write_files(tmp_path, [100, 50])
    with Server(tmp_path) as server:
        client = cellfeed.connect(server.address)
        running, of_rows = job(server), job(server, rows=range(60, 120))
        expected = list(map(contents, of_rows))
        batch = next(iter(running))
        rows, names, sources = batch["index"], batch["obs"]["feed_name"], saved(running)["sources"]

        make_cells(30, seed=7).write_h5ad(tmp_path / "z.h5ad")
        server.reload()
        assert list(client.read(rows=rows).obs_names) == names

        make_cells(30, seed=8, lot=np.arange(30)).write_h5ad(tmp_path / "a.h5ad")
        server.reload()
        for call in (client.read, client.obs, client.gene_stats, lambda rows: job(server, rows=rows)):
            with pytest.raises(cellfeed.Error, match=RENUMBERED):
                call(rows=rows)
        earlier = client.read(rows=rows, sources=sources)
        assert (list(earlier.obs_names), "lot" in earlier.obs) == (names, False)
        assert list(client.read(names=names).obs_names) == names
        assert client.read(rows=[0], allow=["renumbered_rows"]).obs_names[0] == "c8-0"
        of_rows.set_epoch(0)
        assert list(map(contents, of_rows)) == expected

        copy = pickle.loads(pickle.dumps(running))
        del running, of_rows
        client.obs()
        with pytest.raises(cellfeed.Error, match=RENUMBERED):
            client.read(rows=rows)
        del copy
        gc.collect()
        assert client.read(rows=[0]).obs_names[0] == "c8-0"


def test_only_row_numbers_that_the_user_got_count(tmp_path):
    write_files(tmp_path, [100])
    with Server(tmp_path) as server:
        client = cellfeed.connect(server.address)

        def grow(seed):
            make_cells(10, seed=seed).write_h5ad(tmp_path / f"a{9 - seed}.h5ad")
            server.reload()

        client.read(rows=[0])
        grow(1)
        assert client.read(rows=[0]).obs_names[0] == "c1-0"
        client.obs()
        grow(2)
        client.read()
        with pytest.raises(cellfeed.Error, match=RENUMBERED):
            client.read(rows=[0])
        whole(server.address)
        assert client.read(rows=[0]).obs_names[0] == "c2-0"


def test_overlap_is_counted_between_lists_on_one_server_or_two(tmp_path):
    write_files(tmp_path / "one", [30, 40, 50])
    (tmp_path / "other").mkdir()
    anndata.read_h5ad(tmp_path / "one" / "part1.h5ad").write_h5ad(tmp_path / "other" / "part1.h5ad")
    make_cells(20, seed=8).write_h5ad(tmp_path / "other" / "own.h5ad")

    def shared(train, val):
        return [finding.cause for finding in overlap(train, val, "they")]

    with Server(tmp_path / "one") as one, Server(tmp_path / "other") as other:
        train = job(one, sources=["part0.h5ad", "part1.h5ad"])
        assert shared(train, job(one, sources=["part2.h5ad"])) == []
        assert shared(train, job(other, sources=["own.h5ad"])) == []
        for server in (one, other):
            assert shared(train, job(server, sources=["part1.h5ad"])) == ["they share 40 cells"]
        make_cells(10, seed=9).write_h5ad(tmp_path / "one" / "a.h5ad")
        one.reload()
        assert shared(train, job(one, sources=["a.h5ad", "part2.h5ad"])) == []
        assert shared(train, job(one, sources=["a.h5ad", "part0.h5ad"])) == ["they share 30 cells"]
