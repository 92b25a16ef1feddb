"""A finding reaches the trainers whose query touches it, and nobody else. A refusal stops them unless it is allowed."""

import warnings
from functools import partial

import anndata
import grpc
import h5py
import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed import (
    Controls,
    GeneTokens,
    Grouped,
    Labels,
    Log1p,
    Normalize,
    RankTokens,
    RemoteDataset,
    Split,
    Text,
    Weighted,
)
from cellfeed_proto.channel import SERVICE
from cellfeed_proto.v1 import feed_pb2 as pb
from tests.server.checks.refusals import refused
from tests.server.sources.writers import write
from tests.support import Server, labels, make_cells, run, told, whole

DOSES = [0.1, 0.5, 1e-7]
HALVES = {"train": 0.5, "val": 0.5}


def changed(cells, x):
    return anndata.AnnData(x, obs=cells.obs, var=cells.var)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    root, datasets = tmp_path_factory.mktemp("told"), {}

    def add(name, *parts, kind="h5ad", **options):
        (root / name).mkdir()
        sources = [write(kind, part, root / name / str(number)) for number, part in enumerate(parts)]
        datasets[name] = {"sources": sources, **options}

    a, b = (make_cells(300, genes=200, seed=seed, density=0.2) for seed in range(2))
    namesakes = changed(a, b.X)
    add("clean", a, b)
    add("copy", a, b, a)
    add("allowing", a, b, a, allow=["same_cells"])
    add("subset", a, b, a[100:160].copy())
    add("merge", anndata.concat([b, a]), a[::-1, 20:].copy())
    add("normalised copy", a, changed(a, a.X.log1p()))
    add("namesakes", a, namesakes)
    add("numbered", a, b, kind="tiledb")
    add("entrez", *(make_cells(9, genes=[str(7_000 + 3 * i) for i in range(60)], seed=seed) for seed in range(2)))
    add("scaled", changed(a, a.X.toarray() - 0.5), b)
    add("logged", changed(a, a.X.log1p()))
    add("wide", make_cells(9, genes=3_000))
    add("idle", a, b, measurement="RNA", numeric=["dept"], obs_key="cell")
    add("lacking", make_cells(9, age=range(9)), make_cells(9, seed=1))
    add("mixed", make_cells(4, batch=[1, 2] * 2), make_cells(4, seed=1, batch=["x", "y"] * 2))
    add("codes", make_cells(3, note=pd.Categorical(list("abb"))), make_cells(3, seed=1, note=list("xyz")))
    with h5py.File(root / "codes/0", "a") as file:
        file["obs/note/codes"][:] = [-5, 1, 0]
    add("lost", anndata.AnnData(a.X, layers={"odd": a.X}))
    with h5py.File(root / "lost/0", "a") as file:
        file["layers/odd"].attrs["encoding-version"] = "9.0.0"
    add("doses", make_cells(30, dose=np.float32(DOSES * 10), ok=[True, False] * 15))
    add("precisions", make_cells(30, dose=np.float32(DOSES * 10)), make_cells(30, seed=1, dose=DOSES * 10))
    texts = [[f"AC{j}" for j in range(4)]] * 16 + [pd.Categorical(["AC", None] * 2)]
    add("late", *(make_cells(4, seed=seed, seq=text) for seed, text in enumerate(texts)))
    (root / "calls.csv").write_text("cell,call\n" + "".join(f"{name},x\n" for name in a.obs_names))
    add("annotated", a, b, obs_file=root / "calls.csv")
    for sample, cells in (("s1", a), ("s2", b)):
        (root / "samples" / sample).mkdir(parents=True)
        cells.write_h5ad(root / "samples" / sample / "matrix.h5ad")
    (root / "samples.csv").write_text("path\nsamples/s1/matrix.h5ad\n")
    datasets |= {
        "one sample": {"paths": [root / "samples/s1"]},
        "grown": {"paths": [root / "samples"]},
        "by path": {"paths": [root / "samples"], "ids": "path"},
        "by glob": {"paths": [root / "samples/*1/*.h5ad"], "ids": "path"},
        "by manifest": {"manifest": root / "samples.csv", "ids": "path"},
        "skipping": {"paths": [root / "samples/s1", root / "absent.h5ad"], "skip_bad": True},
    }
    with Server(datasets=datasets) as server:
        yield server.address


def test_a_warning_is_cellfeeds_own_and_can_be_an_error(address):
    with warnings.catch_warnings(), pytest.raises(cellfeed.Warning, match=r"^cellfeed: dataset 'skipping'") as caught:
        warnings.simplefilter("error", cellfeed.Warning)
        whole(address, "skipping")
    assert isinstance(caught.value, UserWarning)


GENES = [f"g{i:05}" for i in range(200)]
SILENT = [
    (
        "clean",
        {
            "obs": ["kind", "depth"],
            "split": Split("val", HALVES, "feed_cell"),
            "where": "kind != 'B' and depth != 5000",
        },
    ),
    ("clean", {"preprocess": [Normalize(), Log1p(), GeneTokens(GENES[:20], unknown="drop")]}),
    ("namesakes", {}),
    ("copy", {"where": "feed_source != '2'"}),
    ("numbered", {"rows": range(300)}),
    ("entrez", {}),
    ("scaled", {"where": "feed_source == '1'", "preprocess": [Log1p()]}),
    ("logged", {"preprocess": [GeneTokens(GENES)]}),
    ("lacking", {"obs": ["kind"]}),
    ("lacking", {"obs": ["age"], "where": "age != None"}),
    ("lacking", {"where": "feed_source == '0' and age > 3"}),
    ("codes", {"obs": ["note"], "rows": [3, 4]}),
    ("annotated", {"obs": ["call"], "rows": range(300)}),
    ("clean", {"where": "kind < 'nk'"}),
    ("lacking", {"where": "age != 3 or age == None"}),
    ("mixed", {"obs": [Text("batch")]}),
    ("allowing", {}),
    ("one sample", {"split": Split("val", HALVES, "feed_cell")}),
    ("grown", {"split": Split("val", HALVES, "donor")}),
    ("by path", {"split": Split("val", HALVES, "feed_cell")}),
]
REFUSED = [
    ("copy", {"layer": None}, "same_cells", "'0', '2': they hold the same cells, about 300"),
    ("subset", {}, "same_cells", "'2', '0': they hold the same cells, about 60"),
    ("merge", {}, "same_cells", "'1', '0': they hold the same cells, about (29.|300)"),
    ("normalised copy", {"layer": None}, "same_cells", "'0', '1': they hold the same cells"),
    ("numbered", {}, "unlike_genes", "'0', '1': their genes have only numbers"),
    ("clean", {"where": "kind != 'nk'"}, "unknown_label", "names 'nk'.*did you mean 'NK'"),
    ("clean", {"where": "kind not in ['B', 'nk']"}, "unknown_label", "names 'nk'.*did you mean 'NK'"),
    ("clean", {"where": "kind in ['B', 'nk']"}, "unknown_label", "names 'nk'.*did you mean 'NK'"),
    ("clean", {"where": "kind == 'nk' or depth > 5"}, "unknown_label", "names 'nk'.*did you mean 'NK'"),
    ("clean", {"where": "feed_source != '00'"}, "unknown_label", "names '00'"),
    ("clean", {"order": Grouped("kind", 2, Controls("donor in ['D1', 'd2']"))}, "unknown_label", "you mean 'D2'"),
    ("clean", {"obs": [Labels("kind", ["t", "b"], unknown=-1)]}, "unknown_label", "has none of its labels"),
    ("scaled", {"rows": range(300), "preprocess": [Normalize()]}, "not_counts", "'0': Normalize needs.*negative"),
    ("scaled", {"rows": range(300), "preprocess": [Log1p()]}, "not_counts", "'0': Log1p needs counts.*negative"),
    ("scaled", {}, "mixed_scales", "'0': layer 'X' holds negative values there, and counts in other"),
    ("logged", {"preprocess": [Normalize(), Log1p()]}, "not_counts", "holds logs"),
    ("logged", {"preprocess": [RankTokens(GENES, dict.fromkeys(GENES, 1.0))]}, "not_counts", "holds logs"),
    ("wide", {"preprocess": [GeneTokens(["<pad>", "g00001"], unknown="drop")]}, "unmeasured_genes", "1 of the 3,000"),
    ("lacking", {"where": "age != 3"}, "dropped_source", "'1': no cell there has a value for age"),
    ("mixed", {"obs": ["batch"]}, "mixed_kinds", "numbers in some sources and labels in others"),
    ("codes", {"obs": [Text("note")]}, "damaged_data", "'0': its column 'note' has category codes out of range"),
    ("codes", {"where": "note != 'x'"}, "damaged_data", "'0': its column 'note' has category codes out of range"),
]
TOLD = [
    ("lacking", {"obs": ["age"], "allow": ["missing_numbers"]}, "'1': column 'age' is missing there"),
    ("annotated", {"order": Weighted("kind"), "obs": ["call"]}, "300 cells have no row"),
    ("grown", {"split": Split("val", HALVES, "feed_cell")}, "'s1/matrix.h5ad'.*rests on these ids.*ids = 'path'"),
    ("grown", {"split": Split("a", {"a": ["s1/matrix.h5ad"], "b": "rest"}, "feed_source")}, "rests on these ids"),
    ("skipping", {}, "left out: .*absent.h5ad"),
]


def two_epochs(address, dataset, options):
    cells = RemoteDataset(address, dataset, batch_size=200, layout="scipy", **options)
    assert len([*cells, *cells]) == 2 * len(cells)


@pytest.mark.parametrize(("dataset", "options"), SILENT)
def test_a_query_that_touches_nothing_wrong_is_told_nothing(address, dataset, options):
    with told():
        two_epochs(address, dataset, options)


@pytest.mark.parametrize(("dataset", "options", "pattern"), TOLD)
def test_a_query_is_told_once_of_what_it_touches(address, dataset, options, pattern):
    with told(pattern):
        two_epochs(address, dataset, options)


@pytest.mark.parametrize(("dataset", "options", "code", "pattern"), REFUSED)
def test_a_query_is_refused_for_what_it_touches_unless_it_allows_that(address, dataset, options, code, pattern):
    with refused(code, match=pattern):
        two_epochs(address, dataset, options)
    with told():
        two_epochs(address, dataset, {**options, "allow": [code]})


def test_all_of_a_querys_refusals_come_in_one_error(address):
    options = {
        "where": "kind != 'nk' and share('g0000*') < 20",
        "preprocess": [Log1p()],
        "obs": [Labels("kind", ["t"], unknown=-1)],
    }
    codes = ["mixed_scales", "not_counts", "unknown_label", "share_above_one"]
    with refused(*codes):
        whole(address, "scaled", **options)
    with refused(*codes[2:]):
        whole(address, "scaled", **options, allow=set(codes[:2]))
    assert whole(address, "scaled", **options, allow=codes)[0].n_cells


def test_an_unknown_code_is_refused_with_the_nearest(address, tmp_path):
    with pytest.raises(cellfeed.Error, match=r"allow has 'same_cell'.*did you mean 'same_cells'"):
        whole(address, "clean", allow=["same_cell"])
    assert "did you mean 'same_cells'" in run("inspect", tmp_path, "--allow=same_cell").stderr


def test_a_client_that_ignores_the_findings_gets_no_cell(address):
    query = pb.Query(dataset="copy", layer="X", order=pb.Order(sequential=pb.Order.Sequential()))
    with grpc.insecure_channel(address) as channel:

        def call(method, request, reply):
            return list(
                channel.unary_stream(f"/{SERVICE}/{method}", type(request).SerializeToString, reply.FromString)(request)
            )

        prepared = call("Prepare", pb.PrepareRequest(query=query), pb.PrepareResponse)[-1].prepared
        ((code, severity, sources),) = [(x.code, x.severity, x.sources) for x in prepared.findings]
        assert (code, severity, list(sources)) == ("same_cells", "refusal", ["0", "2"])
        runs = [pb.StreamRequest.Run(start=0, size=10, stride=10, count=1)]
        with pytest.raises(grpc.RpcError, match="hold the same cells"):
            call("Stream", pb.StreamRequest(query=query, digests=prepared.digests, runs=runs), pb.StreamResponse)
        with pytest.raises(grpc.RpcError, match="hold the same cells"):
            call("Sum", pb.SumRequest(query=query, digests=prepared.digests), pb.FetchResponse)


def test_options_that_do_nothing_are_refused(address):
    with refused("unused_option") as caught:
        whole(address, "idle")
    assert all(name in str(caught.value) for name in ("measurement", "'dept'", "obs_key"))


def test_asking_for_a_layer_that_was_left_out_gives_the_cause(address):
    with told(), pytest.raises(cellfeed.Error, match=r"no layer 'odd'.*newer than"):
        whole(address, "lost"), whole(address, "lost", layer="odd")


def test_tables_are_told_too(address):
    client = cellfeed.connect(address)
    with refused("unknown_label"):
        client.obs("clean", ["depth"], where="kind != 'nk'")
    for summarise in (client.gene_stats, partial(client.aggregate, by="feed_source"), client.read):
        with refused("unlike_genes"):
            summarise("numbered")
        summarise("numbered", allow=["unlike_genes"])
    with told():
        assert len(client.obs("copy")) == 900 and client.read("lacking").obs["age"].isna().sum() == 9
        client.obs("clean"), client.var("clean"), client.gene_stats("clean")


def test_ids_by_path_keep_a_split_where_it_is_as_sources_are_added(address):
    client, split = cellfeed.connect(address), Split("val", HALVES, "feed_cell")
    few, more = (
        client.obs(name, ["feed_name", "feed_source"], split=split).to_pandas() for name in ("by glob", "by path")
    )
    assert set(more["feed_source"]) == {"s1/matrix.h5ad", "s2/matrix.h5ad"}
    assert list(few["feed_name"]) == list(more.query("feed_source == 's1/matrix.h5ad'")["feed_name"])
    assert [source["id"] for source in client.describe("by manifest")["sources"]] == ["samples/s1/matrix.h5ad"]


@pytest.mark.parametrize("dataset", ["doses", "precisions"])
@pytest.mark.parametrize("spell", [float, np.float32, str, "{:e}".format])
def test_a_number_is_one_label_in_any_spelling_and_precision(address, dataset, spell):
    doses = [spell(dose) for dose in DOSES]
    _, batch = whole(address, dataset, obs=[Labels("dose", doses, unknown=-1)])
    n = len(batch["index"])
    assert batch["obs"]["dose"].tolist() == [0, 1, 2] * (n // 3)
    split = Split("low", {"low": doses[::2], "high": "rest"}, "dose")
    assert whole(address, dataset, split=split)[1]["index"].tolist() == [i for i in range(n) if i % 3 != 1]
    order = Weighted("dose", dict(zip(doses, (0, 0, 1), strict=True)), cells=500)
    (drawn,) = RemoteDataset(address, dataset, batch_size=500, order=order, layout="scipy")
    assert set(drawn["index"]) == set(range(2, n, 3))


def test_filters_and_truth_values_follow_the_same_rule(address):
    for where, rows in (("dose == 0.1", range(0, 60, 3)), ("dose <= 0.1", [i for i in range(60) if i % 3 != 1])):
        assert whole(address, "precisions", where=where)[1]["index"].tolist() == list(rows)
    _, batch = whole(address, "doses", obs=[Labels("ok", {"true": 7, "false": 8})])
    assert batch["obs"]["ok"].tolist() == [7, 8] * 15


def test_text_may_be_missing_in_any_source(address):
    _, batch = whole(address, "late", obs=[Text("seq")])
    assert batch["obs"]["seq"] == ["AC0", "AC1", "AC2", "AC3"] * 16 + ["AC", ""] * 2
    assert batch["obs_missing"]["seq"].tolist() == [False] * 64 + [False, True] * 2


def test_label_codes_that_shift_under_a_saved_state_are_told(tmp_path):
    make_cells(6).write_h5ad(tmp_path / "a.h5ad")
    for name, calls in (("before", "BBTTTT"), ("after", "ABTTTT")):
        (tmp_path / f"{name}.csv").write_text("cell,call\n" + "".join(f"c0-{i},{x}\n" for i, x in enumerate(calls)))
    datasets = {name: {"paths": [tmp_path], "obs_file": tmp_path / f"{name}.csv"} for name in ("before", "after")}
    with Server(datasets=datasets) as server:

        def stream(name, column):
            return RemoteDataset(server.address, name, batch_size=6, obs=["kind", column], layout="scipy")

        state = stream("before", "call").state_dict()
        with refused("changed_labels", match="labels of 'call' have changed.*Labels"):
            stream("after", "call").load_state_dict(state)
        with told():
            stream("before", "call").load_state_dict(state)
            stream("after", "call").load_state_dict({key: state[key] for key in state if key != "labels"})
            pinned = stream("after", Labels("call", ["B", "T", "A"]))
            pinned.load_state_dict(state)
        (batch,) = pinned
        assert labels(pinned, batch, "call") == ["ABTTTT"[row] for row in batch["index"]]
