"""Datasets that gain sources under running jobs, and `sources=`."""

import json
from itertools import islice

import anndata
import pandas as pd
import pytest
from torch.utils.data import DataLoader

import cellfeed
from cellfeed._sources import KeptSources, given_sources
from tests.support import Server, assert_rows, dense, labels, make_cells, whole, write_files

pytestmark = [pytest.mark.xdist_group("growth"), pytest.mark.filterwarnings("ignore::cellfeed.Warning")]


def add_file(path, n=70):
    """It has genes and labels that sort ahead of the others'."""
    path.parent.mkdir(exist_ok=True)
    cells = make_cells(n, ["a0", "a1", "g00003"], seed=99, density=0.5, kind=pd.Categorical(["A"] * n))
    cells.write_h5ad(path)


def job(address, dataset=None, **options):
    return cellfeed.RemoteDataset(address, dataset, **{"batch_size": 50, "obs": ["kind", "feed_source"], **options})


def contents(batches):
    return [
        (b["index"].tolist(), dense(b["X"]).tobytes(), {name: codes.tolist() for name, codes in b["obs"].items()})
        for b in batches
    ]


def test_a_job_keeps_to_its_sources_through_a_reload_and_a_restart(tmp_path):
    """The new file has an old one's name and size, and as the fifth it lowers the number of sampled runs."""
    old = write_files(tmp_path / "b", [300, 200, 100, 150])
    with Server(tmp_path / "*" / "*.h5ad", memory="64MiB", ids="name") as server:
        expected = contents(islice(job(server.address, repeat=True), 45))
        running = job(server.address, repeat=True)
        in_workers = job(server.address)
        batches = iter(running)
        seen = contents(islice(batches, 4))
        add_file(tmp_path / "a" / "part1.h5ad", 200)
        server.reload()
        seen += contents(islice(batches, 4))
        state = json.loads(json.dumps(running.state_dict()))
        server.kill()
        server.start()
        assert seen + contents(islice(batches, 37)) == expected
        again = iter(job(server.address, repeat=True, sources=state["sources"]))
        assert contents(islice(again, 45)) == expected
        while not running.stats()["reconnects"]:  # It may have read far ahead before the reload.
            assert contents([next(batches)]) == contents([next(again)])
        assert contents(islice(batches, 100)) == contents(islice(again, 100))
        batches.close()
        again.close()
        loader = DataLoader(in_workers, batch_size=None, num_workers=2)
        assert contents(loader) + contents(loader) == expected[:30]
        assert server.counters()["errors"] == 0

        new = job(server.address, repeat=True, allow=["unmeasured_genes"])
        assert (new.n_cells, new.genes[:2], new.categories["kind"][0]) == (950, ["a0", "a1"], "A")
        with pytest.raises(cellfeed.Error, match=r'4 sources and this dataset of 5.*sources=state\["sources"\]'):
            new.load_state_dict(state)
        resumed = job(server.address, repeat=True, sources=state["sources"])
        resumed.load_state_dict(state)
        assert (resumed.genes, resumed.categories) == (list(old.var_names), running.categories)
        assert contents(islice(resumed, 37)) == expected[8:]

        released = {key: value for key, value in state.items() if key != "sources"}
        with pytest.raises(cellfeed.Error, match=r"sources=dict.fromkeys"):
            new.load_state_dict(released)
        with pytest.raises(cellfeed.Error, match=r"may be any of 'a/part1.h5ad', 'b/part1.h5ad'"):
            job(server.address, sources=dict.fromkeys(state["sources"]))
        job(server.address, sources=dict.fromkeys(f"b/{name}" for name in state["sources"])).load_state_dict(released)

        add_file(tmp_path / "b" / "part2.new", 100)
        (tmp_path / "b" / "part2.new").rename(tmp_path / "b" / "part2.h5ad")
        server.reload()
        with pytest.raises(cellfeed.Error, match=r"'part2.h5ad' changed since"):
            list(in_workers)
        (tmp_path / "b" / "part0.h5ad").unlink()
        server.reload()
        with pytest.raises(cellfeed.Error, match=r"'part0.h5ad' is not served"):
            list(in_workers)


def test_a_job_spans_replicas_that_have_and_have_not_reloaded(tmp_path):
    write_files(tmp_path, [300, 200])
    with Server(tmp_path) as one, Server(tmp_path) as other:
        running = job([one.address, other.address])
        expected = contents(running)
        add_file(tmp_path / "a.h5ad")
        one.reload()
        running.set_epoch(0)
        assert contents(running) == expected
        assert contents(job([one.address, other.address], sources=running.state_dict()["sources"])) == expected


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Twelve sources with a joined table, and two of them alone with the same table."""
    folder = tmp_path_factory.mktemp("corpus")
    cells = write_files(folder / "b", [20 + n for n in range(11)])
    add_file(folder / "a" / "part1.h5ad")
    table = pd.DataFrame({"feed_name": cells.obs_names, "lot": [name.split("-")[0] for name in cells.obs_names]})
    table.assign(tag="t" + table["feed_name"]).to_csv(folder / "lots.csv", index=False)
    alone = [folder / "b" / "part1.h5ad", folder / "b" / "part5.h5ad"]
    paths = {"all": [folder / "a", folder / "b"], "alone": alone}
    with Server(datasets={name: {"paths": own, "obs_file": [folder / "lots.csv"]} for name, own in paths.items()}) as s:
        yield s.address, anndata.concat([anndata.read_h5ad(path) for path in alone]), folder


def test_the_sources_of_a_state_are_as_if_served_alone(corpus):
    address, cells, _ = corpus
    options = {"obs": ["kind", "lot", "feed_source", cellfeed.Text("tag")], "where": "tag != 'tc5-0'"}
    part, batch = whole(address, "all", sources=dict.fromkeys(["part5.h5ad", "b/part1.h5ad"]), **options)
    alone, _ = whole(address, "alone", **options)
    assert part.state_dict()["fingerprint"] == alone.state_dict()["fingerprint"]
    assert (part.genes, part.categories) == (alone.genes, alone.categories)
    (rows,) = assert_rows([batch], cells.X)
    assert list(cells.obs_names[rows]) == [name for name in cells.obs_names if name != "c5-0"]
    assert labels(part, batch, "lot") == ["c1"] * 21 + ["c5"] * 24
    assert list(batch["obs"]["tag"]) == [f"t{name}" for name in cells.obs_names[rows]]
    again = job(address, "all", sources=part.state_dict()["sources"])
    assert again.categories["feed_source"] == ["part1.h5ad", "part5.h5ad"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "sources is empty"),
        (["part55.h5ad"], "is not served.*did you mean 'part5.h5ad'"),
        (["part5.h5ad", "b/part5.h5ad"], "twice"),
        ({"part5.h5ad": "00"}, "damaged"),
        ({"part5.h5ad": 3}, "is wrong"),
        ({"compressed": ["abcd"]}, "is wrong"),
    ],
)
def test_wrong_sources_are_refused(corpus, sources, message):
    with pytest.raises(cellfeed.Error, match=message):
        job(corpus[0], "all", sources=sources)


def test_a_long_list_is_saved_compressed():
    kept = KeptSources([f"plate{n}.h5ad" for n in range(5000)], bytes(range(7)) * 5000)
    saved = json.dumps(kept.saved())
    assert len(saved) < len(json.dumps(kept.ids)) / 4
    assert given_sources(json.loads(saved)) == kept
