"""Properties of real files that broke other loaders. Each case writes its files and returns its check."""

import warnings
from functools import partial

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import cellfeed
from tests.support import Server, assert_rows, labels, make_cells, run, usable, whole

pytestmark = pytest.mark.xdist_group("faults")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def save(folder, *parts, **options):
    for number, part in enumerate(parts):
        part.write_h5ad(folder / f"{number}.h5ad", **options)


def edit(folder, number=0):
    return h5py.File(folder / f"{number}.h5ad", "a")


def put(group, name, values, **options):
    attributes = dict(group.pop(name).attrs)
    group.create_dataset(name, data=values, **options).attrs.update(attributes)


def rows_are(*matrices, **options):
    return lambda get, _: assert_rows(
        [get(**options)[1]], sparse.vstack([sparse.csr_matrix(x) for x in matrices], "csr")
    )


def labels_are(column, expected):
    def check(get, _):
        cells, batch = get(obs=[column])
        assert labels(cells, batch, column) == expected
        assert cells.categories[column] == sorted(set(expected) - {None})

    return check


@case
def counts_in_raw_and_files_of_very_different_sizes(folder):
    parts = [make_cells(n, seed=n) for n in (3, 30_000)]
    for part in parts:
        part.raw = part.copy()
        part.X = part.X.log1p()
    save(folder, *parts)
    return rows_are(*(part.raw.X for part in parts), layer="raw")


@case
def code_minus_one_and_each_file_with_its_own_categories(folder):
    columns = pd.Categorical(["z", None, "a"], ["z", "a", "unused"]), pd.Categorical([None, "m", "z"], ["m", "z"])
    save(folder, *(make_cells(3, seed=seed, kind=column) for seed, column in enumerate(columns)))
    return labels_are("kind", ["z", None, "a", None, "m", "z"])


def soma_store(path, ids, shape):
    import tiledbsoma as soma

    with soma.Experiment.create(str(path)) as experiment:
        for parent, name, joinids in ((experiment, "obs", ids), (None, "var", [2, 5000, 5001])):
            if parent is None:
                parent = experiment.add_new_collection("ms").add_new_collection("RNA", soma.Measurement)
            table = pa.table(
                {"soma_joinid": pa.array(joinids[::-1], pa.int64()), f"{name}_id": [f"n{i}" for i in joinids[::-1]]}
            )
            parent.add_new_dataframe(name, schema=table.schema, domain=[(0, max(joinids))]).write(table)
        array = parent.add_new_collection("X").add_new_sparse_ndarray("data", type=pa.float32(), shape=shape)
        entries = {"soma_dim_0": [ids[2], ids[0], ids[2], ids[0] + 2], "soma_dim_1": [5001, 5000, 2, 2]}
        array.write(pa.table({**entries, "soma_data": pa.array([1, 2, 3, 9], pa.float32())}))
    return np.array([[0, 2, 0], [0, 0, 0], [3, 0, 1]])


@case
def large_soma_joinids_with_gaps(folder):
    ids = [2**24 + 1, 2**24 + 2, 2**40 + 1]
    expected = soma_store(folder / "store", ids, (2**41, 6000))

    def check(get, _):
        cells, batch = get(obs=["soma_joinid", "feed_name"])
        assert assert_rows([batch], expected) == [[0, 1, 2]]
        assert batch["obs"]["soma_joinid"].tolist() == ids
        assert (batch["obs"]["feed_name"], cells.genes) == ([f"n{i}" for i in ids], ["n2", "n5000", "n5001"])

    return check


@case
def a_soma_shape_of_two_to_the_31(folder):
    return rows_are(soma_store(folder / "store", [0, 1, 3], (2**31 - 1, 2**31 - 1)))


@case
def compound_obs_and_old_categories(folder):
    save(folder, make_cells(3), make_cells(3))
    with edit(folder, 0) as file:
        del file["obs"]
        file["obs"] = np.array([(b"x", 1), (b"y", 0), (b"z", -1)], [("index", "S1"), ("kind", "i1")])
        file["uns/kind_categories"] = [b"B", b"T"]
    with edit(folder, 1) as file:
        del file["obs/kind"]
        file["obs/kind"], file["obs/__categories/kind"] = np.array([0, 0, 1], "i1"), [b"T", b"NK"]
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
    return labels_are("kind", ["T", "B", None, "T", "T", "NK"])


@case
def a_square_csc_among_csr(folder):
    parts = [make_cells(60, seed=seed) for seed in range(3)]
    parts[1].X = parts[1].X.tocsc()
    save(folder, *parts)
    return rows_are(*(part.X for part in parts))


@case
def dense_chunked_or_not(folder):
    parts = [make_cells(70, seed=seed) for seed in range(2)]
    for part in parts:
        part.X = part.X.toarray()
    save(folder, *parts)
    with edit(folder) as file:
        put(file, "X", parts[0].X, chunks=(9, 7))
    return rows_are(*(part.X for part in parts))


@case
def an_index_that_is_a_group_or_has_another_name(folder):
    save(folder, *(make_cells(2, genes=2) for _ in range(3)))
    indexes = pd.array(["a", "b"], "string"), pd.Categorical(["d", "c"]), np.array(["e", "f"], object)
    with anndata.settings.override(allow_write_nullable_strings=True):
        for number, index in enumerate(indexes):
            with edit(folder, number) as file:
                for table, values in (("obs", index), ("var", pd.array(["G", "H"], "string"))):
                    anndata.io.write_elem(file[table], "names", values)
                    file[table].attrs["_index"] = "names"

    def check(get, _):
        cells, batch = get(obs=["feed_name"])
        assert (batch["obs"]["feed_name"], cells.genes) == (list("abdcef"), ["G", "H"])

    return check


@case
def unsorted_repeated_and_zero_entries(folder):
    cells = make_cells(2, genes=4)
    cells.X = sparse.csr_matrix((np.float32([1, 2, 3, 0, 5, -5, 7]), [3, 0, 3, 1, 2, 2, 1], [0, 4, 7]), (2, 4))
    save(folder, cells)

    def check(get, _):
        x = get()[1]["X"]
        assert (x.indptr.tolist(), x.indices.tolist(), x.data.tolist()) == ([0, 2, 3], [0, 3, 1], [2, 4, 7])

    return check


def with_repeated_genes(scale=1):
    return anndata.AnnData(np.float32([[1, 2, 4]]) * scale, var=pd.DataFrame(index=["A", "B", "A"]))


@case
def repeated_genes_stay_apart_until_asked_for_by_name(folder):
    save(folder, with_repeated_genes(), with_repeated_genes(scale=2))

    def check(get, _):
        assert get()[1]["X"].toarray().tolist() == [[1, 2, 4], [2, 4, 8]]
        with pytest.warns(UserWarning, match="'A'.*summed"):
            assert get(genes=["B", "A"])[1]["X"].toarray().tolist() == [[2, 5], [4, 10]]

    return check


@case
def repeated_genes_are_summed_for_a_join(folder):
    save(folder, with_repeated_genes(), anndata.AnnData(np.float32([[7, 8]]), var=pd.DataFrame(index=["B", "A"])))

    def check(get, _):
        with pytest.warns(UserWarning, match="'A'.*summed"):
            assert get()[1]["X"].toarray().tolist() == [[5, 2], [8, 7]]

    return check


@case
def all_nan_in_one_file_and_text_in_another(folder):
    save(folder, make_cells(2, note=[np.nan, np.nan]), make_cells(2, seed=1, note=["y", "x"]))
    return labels_are("note", [None, None, "y", "x"])


@case
def mixed_precision_and_unequal_chunks(folder):
    parts = [make_cells(200, seed=seed) for seed in range(2)]
    parts[1].X = parts[1].X.astype(np.float64) / 3
    save(folder, *parts)
    with edit(folder, 1) as file:
        put(file["X"], "data", parts[1].X.data, chunks=(37,), compression="gzip")
        put(file["X"], "indices", parts[1].X.indices, chunks=(101,), compression="lzf")
    return rows_are(*(part.X for part in parts))


@case
def codes_out_of_range(folder):
    save(folder, make_cells(3, kind=pd.Categorical(["a", "b", "b"])))
    with edit(folder) as file:
        put(file["obs/kind"], "codes", np.int32([-(2**31), 1, 7]))

    def check(get, _):
        with pytest.raises(cellfeed.Error, match=r"(?s)'kind' has category codes out of range.*damaged_data"):
            get(obs=["kind"])
        labels_are("kind", [None, "b", None])(partial(get, allow=["damaged_data"]), _)

    return check


@case
def odd_column_names_and_extra_keys(folder):
    save(folder, make_cells(2, ratio=["hi", "lo"]))
    with edit(folder) as file:
        # As anndata wrote such a name before it refused to: the slash makes a group.
        file["obs"].move("ratio", "CD4/CD8 ratio")
        file["obs"].attrs["column-order"] = ["kind", "donor", "depth", "score", "CD4/CD8 ratio"]
        file["extra/thing"] = [1, 2, 3]

    def check(get, describe):
        labels_are("CD4/CD8 ratio", ["hi", "lo"])(get, describe)
        assert get(where="attr('CD4/CD8 ratio') == 'lo'")[1]["index"].tolist() == [1]

    return check


@case
def counts_beside_normalised_values(folder):
    parts = [make_cells(20, seed=seed) for seed in range(2)]
    parts[1].X = parts[1].X.log1p()
    save(folder, *parts)

    def check(get, describe):
        assert describe()["layers"][0]["values"] == "mixed"
        with pytest.raises(cellfeed.Error, match="mixed_scales"):
            get()

    return check


@case
def numbers_of_several_types_and_a_file_with_no_cells(folder):
    parts = make_cells(2, n=np.uint8([1, 255])), make_cells(0), make_cells(1, seed=1, n=[2**60 + 1])
    parts += (make_cells(1, seed=2),)
    save(folder, *parts)

    def check(get, _):
        batch = get(obs=["n"], allow=["missing_numbers"])[1]
        assert (batch["obs"]["n"].tolist(), batch["obs_missing"]["n"].tolist()) == (
            [1, 255, 2**60 + 1, 0],
            [0, 0, 0, 1],
        )

    return check


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("case") for name in usable(CASES)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checks = {name: CASES[name](folder) for name, folder in folders.items()}
    with Server(datasets={name: {"paths": [folder]} for name, folder in folders.items()}) as server:
        yield server.address, checks


@pytest.mark.parametrize("name", CASES)
def test_the_right_result(served, name):
    address, checks = served
    checks[name](lambda **options: whole(address, name, **options), lambda: cellfeed.connect(address).describe(name))


def test_gene_ids_in_a_column_here_and_in_the_index_there(tmp_path):
    ids = [f"ENSG{i}" for i in range(60)]
    parts = make_cells(5, genes=ids), make_cells(5, seed=1)
    parts[1].var["ensembl"] = ids[::-1]
    save(tmp_path, *parts)
    keyed = [{"path": tmp_path / "0.h5ad"}, {"path": tmp_path / "1.h5ad", "gene_key": "ensembl"}]
    with Server(datasets={"naive": {"paths": [tmp_path]}, "keyed": {"sources": keyed}}) as server:
        with pytest.raises(cellfeed.Error, match=r"(?s)gene_key.*unlike_genes"):
            whole(server.address, "naive")
        assert_rows(
            [whole(server.address, "keyed", genes=ids)[1]], sparse.vstack([parts[0].X, parts[1].X[:, ::-1]], "csr")
        )


def overflow(file, outside):
    put(file["X"], "indptr", np.int32([0, 2**31 - 5, -(2**31) + 9, -(2**31) + 20]))


def short_offsets(file, outside):
    put(file["X"], "indptr", np.int32([0, 1, 2, 10**6]))


def gene_out_of_range(file, outside):
    file["X/indices"][0] = 60


def external_link(file, outside):
    del file["X"]
    file["X"] = h5py.ExternalLink(outside, "X")


def soft_link_through_an_external_one(file, outside):
    del file["X"]
    file["uns/far"], file["X"] = h5py.ExternalLink(outside, "/"), h5py.SoftLink("/uns/far/X")


def virtual(file, outside):
    layout = h5py.VirtualLayout(file["X"].pop("data").shape, "f4")
    layout[:] = h5py.VirtualSource(outside, "X/data", layout.shape)
    file["X"].create_virtual_dataset("data", layout)


def external_storage(file, outside):
    shape = file["X"].pop("data").shape
    file["X"].create_dataset("data", shape, "f4", external=[(outside, 0, 4 * shape[0])])


def test_corrupt_files_and_links_to_other_files_are_refused_at_opening(tmp_path):
    causes = {
        overflow: "overflowed int32",
        short_offsets: "indptr ends at",
        gene_out_of_range: "gene index lies outside",
    }
    causes |= dict.fromkeys(
        (external_link, soft_link_through_an_external_one, virtual, external_storage), "outside the file"
    )
    save(tmp_path, *(make_cells(3) for _ in range(len(causes) + 1)))
    for number, damage in enumerate(causes, 1):
        with edit(tmp_path, number) as file:
            damage(file, str(tmp_path / "0.h5ad"))
    lines = run("inspect", tmp_path).stdout.splitlines()
    for number, cause in enumerate(causes.values(), 1):
        assert any(f"{number}.h5ad" in line and cause in line for line in lines), cause


def test_damage_that_sampling_misses_is_an_error_when_it_is_read(tmp_path):
    for name in ("index", "chunk"):
        (tmp_path / name).mkdir()
        save(tmp_path / name, make_cells(3_000))
        with edit(tmp_path / name) as file:
            if name == "index":
                file["X/indices"][file["X/indptr"][200]] = -7
            else:
                put(file["X"], "data", file["X/data"][:], chunks=(100,), compression="gzip")
                file["X/data"].id.write_direct_chunk((1200,), b"\x78\x9c not deflate")
    with Server(datasets={name: {"paths": [tmp_path / name]} for name in ("index", "chunk")}) as server:
        for name in ("index", "chunk"):
            with pytest.raises(cellfeed.Error, match=rf"0\.h5ad: .*{name}.*corrupt"):
                whole(server.address, name)
