import json

import pytest

import cellfeed
from cellfeed_server.catalog.ids import shortest_ids
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.settings import Config, read_config, read_manifest
from cellfeed_server.sources.discovery.discover import expand
from tests.support import Server, make_cells

VERSION_1 = """
version = 1
[server]
memory = "2GiB"
cache_dir = "cache"
[datasets.lung]
paths = ["a.h5ad"]
gene_key = "ensembl"
tiledb_config.sm.io_concurrency_level = 4
sources = [{ path = "/data/b.h5ad", id = 7, gene_key = "_index" }]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_config_opens(tmp_path, encoding):
    (tmp_path / "c.toml").write_text(VERSION_1, encoding, newline="\r\n")
    config = Config.model_validate(read_config(str(tmp_path / "c.toml")))
    assert (config.server.memory, config.server.cache_dir) == (2 << 30, str(tmp_path / "cache"))
    specs = [entry.spec for entry in config.datasets["lung"].entries()]
    assert [(s.path, s.id, s.gene_key) for s in specs] == [
        (str(tmp_path / "a.h5ad"), None, "ensembl"),
        ("/data/b.h5ad", "7", "_index"),
    ]
    assert specs[1].tiledb_config == {"sm.io_concurrency_level": "4"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cache_dir", "cache_dri", "'server.cache_dri'; did you mean 'cache_dir'"),
        ('gene_key = "ens', 'genekey = "ens', "did you mean 'gene_key'"),
        ("id = 7", "idd = 7", "did you mean 'id'"),
        ("[datasets.lung]", "[dataset.lung]", "did you mean 'datasets'"),
        ("[server]\n", "", "belongs under"),
        ("version = 1", "version = 3", "upgrade cellfeed"),
        ('"2GiB"', "2GiB", "not valid TOML.*line 4"),
    ],
)
def test_a_wrong_config_gets_its_cause(tmp_path, old, new, message):
    (tmp_path / "c.toml").write_text(VERSION_1.replace(old, new))
    with pytest.raises(cellfeed.Error, match=rf"c\.toml: .*{message}"):
        read_config(str(tmp_path / "c.toml"))


MANIFESTS = {
    "clean.csv": "path,id,gene_key\né a.h5ad,001,\nb.h5ad,,ids\n".encode(),
    "excel.csv": "\ufeffPath;ID;Gene Key;\r\n\r\né a.h5ad;001;;\r\n;;;\r\n b.h5ad ;;ids;\r\n".encode(),
    "options.csv": 'path,id,options\né a.h5ad,001,\nb.h5ad,,"{""gene_key"": ""ids""}"'.encode("utf-16"),
    "list.json": json.dumps(
        [{"path": "é a.h5ad", "id": "001"}, {"path": "b.h5ad", "options": {"gene_key": "ids"}}]
    ).encode(),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_read_alike_however_they_were_saved(tmp_path, name):
    (tmp_path / name).write_bytes(MANIFESTS[name])
    found = [(spec.path, spec.id, spec.gene_key) for spec in read_manifest(str(tmp_path / name))]
    assert found == [(str(tmp_path / "é a.h5ad"), "001", None), (str(tmp_path / "b.h5ad"), None, "ids")]


def test_sources_keep_their_order_and_get_unique_ids(tmp_path):
    for name in ("z/x.h5ad", "a/x.h5ad", "a/y.h5ad", "a/.hidden.h5ad"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        make_cells(2).write_h5ad(tmp_path / name)
    specs = [spec for path in ("z", "a/*.h5ad") for spec in expand(SourceSpec(path=str(tmp_path / path)))]
    assert [name.text for name in shortest_ids(specs)] == ["z/x.h5ad", "a/x.h5ad", "y.h5ad"]
    with pytest.raises(cellfeed.Error, match="listed twice"):
        shortest_ids(specs + specs[:1])


def test_a_fingerprint_follows_the_data_and_not_its_place(tmp_path):
    edited = make_cells(9)
    edited.X.data[0] += 1
    for name, cells, compression in (
        ("here", make_cells(9), None),
        ("there", make_cells(9), "gzip"),
        ("edited", edited, None),
    ):
        (tmp_path / name).mkdir()
        cells.write_h5ad(tmp_path / name / "a.h5ad", compression=compression)
    (tmp_path / "m.csv").write_text("path\nthere/a.h5ad\n")
    datasets = {"here": {"paths": [tmp_path / "here"]}, "there": {"manifest": tmp_path / "m.csv"}}
    with Server(datasets={**datasets, "edited": {"paths": [tmp_path / "edited"]}}) as server:
        here, there, other = (entry["fingerprint"] for entry in cellfeed.connect(server.address).datasets())
        assert here == there != other
        with pytest.raises(cellfeed.Error, match="several datasets"):
            cellfeed.RemoteDataset(server.address, batch_size=1)
        state = cellfeed.RemoteDataset(server.address, "here", batch_size=1).state_dict()
        with pytest.raises(cellfeed.Error, match="the data"):
            cellfeed.RemoteDataset(server.address, "edited", batch_size=1).load_state_dict(state)
