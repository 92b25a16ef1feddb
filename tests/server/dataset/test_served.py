"""Growth, with no server: earlier datasets, ids, and caches that belong to sources."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from cellfeed_proto.errors import Error
from cellfeed_server.arrow import as_text
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset.packings import rows_in, totals_in
from cellfeed_server.dataset.served import IDLE_SECONDS, serve
from cellfeed_server.dataset.tracks import texts_of
from cellfeed_server.store import packing
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.store import Store
from cellfeed_server.work import Work
from tests.server.sources.writers import write
from tests.support import make_cells

GENES = [f"g{i:03}" for i in range(80, 0, -1)]  # Not sorted, so a union moves every column.
NEWCOMERS = {
    "the same genes": lambda: make_cells(50, GENES, 9),
    "a new gene": lambda: make_cells(50, ["a", *GENES[5:]], 9),
    "a wider type": lambda: with_type(make_cells(50, ["z", *GENES], 9), np.float64),
}


def with_type(cells, dtype):
    cells.X = cells.X.astype(dtype)
    return cells


class Lab:
    """A folder that is served, and the cells in it by file name."""

    def __init__(self, folder, stack):
        self.folder, self.files, self._stack = folder / "data", {}, stack
        self.folder.mkdir()
        self.cache = str(folder / "cache")

    def add(self, name, cells, kind="h5ad"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        cells.obsm["pca"] = np.arange(2.0 * len(cells)).reshape(-1, 2) + len(self.files)
        write(kind, cells, self.folder / name)
        self.files[name] = cells

    def start(self, memory=1 << 26, disk=False, **options):
        store = self._stack.enter_context(closing(Store(memory, Disk(self.cache, 1 << 28) if disk else None, 1)))
        self.config = DatasetConfig(**{"paths": [str(self.folder)], **options})
        self.served = serve("d", self.config, store, lambda done, total: None)
        return self.served.dataset

    def reload(self):
        self.served.open(self.config, lambda done, total: None)
        return self.served.dataset

    def keeping_to(self, dataset):
        ids = sorted(member.id for member in dataset.members)
        return self.served.keeping_to(self.served.dataset, ids, dataset.source_marks, Work())

    def expected(self, dataset, genes):
        parts = [self.files[member.id].to_df() for member in dataset.members]
        if dataset.layer("X").axis.drops_versions:
            parts = [part.rename(columns=lambda gene: gene.partition(".")[0]) for part in parts]
        summed = [part.T.groupby(level=0).sum().T.reindex(columns=genes, fill_value=0) for part in parts]
        return np.concatenate(summed), np.concatenate([part.sum(axis=1) for part in parts])

    def read(self, dataset, genes=None, rows=None):
        """Checks X against the files, and gives how many rows came from a source, and how many bytes."""
        layer, caches = dataset.layer("X"), self.served.caches
        before = caches.tally.source, caches.usage.meter.total
        names = layer.axis.stored.to_pylist() if genes is None else genes
        matrix, totals = (part if rows is None else part[rows] for part in self.expected(dataset, names))
        if genes is None:
            pieces = list(dataset.store.scan(dataset.matrix_track(layer), rows, threading.Event()))
        else:
            self._subset = dataset.gene_subset(layer, as_text(pa.array(genes)), repr(genes), Work())
            pieces = list(dataset.store.scan(self._subset.track, rows, threading.Event()))
            np.testing.assert_array_equal(np.concatenate(list(map(totals_in, pieces))), totals)
            pieces = map(rows_in, pieces)
        unpacked = (packing.unpack(piece, len(names), layer.dtype) for piece in pieces)
        found = [sparse.csr_matrix(part[::-1], (len(part.indptr) - 1, len(names))).toarray() for part in unpacked]
        np.testing.assert_array_equal(np.concatenate(found), matrix)
        return caches.tally.source - before[0], caches.usage.meter.total - before[1]


@pytest.fixture
def lab(tmp_path):
    with ExitStack() as stack:
        yield Lab(tmp_path, stack)


def old_rows(dataset):
    """The newcomer sorts first."""
    return np.arange(dataset.members[0].n_cells, dataset.n_cells)


@pytest.mark.parametrize("genes", [None, ["g007", "a", "g079"]], ids=["all genes", "some genes"])
@pytest.mark.parametrize("level", ["RAM", "disk", "disk, after a restart"])
@pytest.mark.parametrize("newcomer", NEWCOMERS)
def test_no_cached_row_is_read_again_after_growth(lab, newcomer, level, genes):
    """As the fifth file, the newcomer also changes how many rows are sampled of each."""
    for seed, kind in enumerate(["h5ad", "h5ad-csc", "h5ad-dense", "h5ad-gzip"]):
        lab.add(f"b{seed}.h5ad", make_cells(150 + seed, GENES, seed), kind)
    before = lab.start(disk=level != "RAM")
    assert lab.read(before, genes)[1] > 0
    lab.add("a.h5ad", NEWCOMERS[newcomer]())
    if level == "disk":
        before.store.forget(before.every_track())
    after = lab.start(disk=True) if "restart" in level else lab.reload()
    assert lab.read(after, genes, old_rows(after)) == (0, 0)
    assert lab.read(lab.keeping_to(before), genes) == (0, 0)
    assert lab.read(after, genes)[1] > 0


def test_rows_that_are_partly_cached_come_in_order_and_only_the_rest_is_read(lab):
    lab.add("b.h5ad", make_cells(640, GENES, 1))
    cached = np.flatnonzero(np.arange(640) // 16 % 3 == 0)
    lab.read(lab.start(), rows=cached)
    lab.add("a.h5ad", NEWCOMERS["a new gene"]())
    after = lab.reload()
    assert lab.read(after, rows=old_rows(after))[0] == 640 - len(cached)


def test_a_whole_pass_is_not_made_again_after_growth(lab):
    lab.add("b.h5ad", make_cells(640, GENES, 1), "h5ad-csc")
    lab.read(lab.start(), rows=np.arange(3))
    lab.add("a.h5ad", NEWCOMERS["a new gene"]())
    after = lab.reload()
    assert lab.read(after, rows=old_rows(after)) == (0, 0)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_genes_that_were_summed_are_not_taken_for_genes_that_are_apart(lab):
    lab.add("b.h5ad", cells := make_cells(40, ["x", "y", "x"], 1, density=0.9))
    before = lab.start()
    lab.add("a.h5ad", make_cells(5, ["z"], 2, density=0.9))
    lab.read(lab.reload())
    track = lab.keeping_to(before).matrix_track(before.layer("X"))
    (records,) = before.store.scan(track, None, threading.Event())
    assert (sparse.csr_matrix(packing.unpack(records, 3, np.float32)[::-1], (40, 3)) != cells.X).nnz == 0


def ensembl(number, version):
    return f"ENSG{number:011}{version}"


# Lists that give equal unions in several ways: sorted or not, whole or a part, and with versions or none.
LISTS = [
    [ensembl(i, "") for i in range(8)],
    [ensembl(i, "") for i in range(7, -1, -1)],
    [ensembl(i, "") for i in (5, 1, 3)],
    [ensembl(i, ".1") for i in range(8)],
    [ensembl(i, ".2") for i in (7, 0, 2)],
    [ensembl(i, "") for i in (9, 0, 1)],
]


@pytest.mark.parametrize("seed", range(12))
def test_borrowed_rows_are_on_the_right_genes_whatever_was_served_before(lab, seed):
    random = np.random.default_rng(seed)
    disk = bool(seed % 2)
    datasets = []
    for number, genes in enumerate([0, *random.integers(len(LISTS), size=4)]):
        cells = with_type(make_cells(40, LISTS[genes], number, 0.7), random.choice(["int32", "float32"], p=[0.1, 0.9]))
        lab.add(f"{random.choice(['a', 'z'])}{number}.h5ad", cells)
        datasets.append(lab.start(disk=disk) if not number or (disk and random.random() < 0.5) else lab.reload())
        for place in random.integers(len(datasets), size=2):
            lab.read(lab.keeping_to(datasets[place]))
    lab.read(datasets[-1])


def test_idle_datasets_give_up_the_pages_that_the_served_one_has_too(lab):
    lab.add("b.h5ad", make_cells(640, GENES, 1))
    lab.read(dataset := lab.start())
    size = dataset.store.budget.cached
    for number in range(3):
        lab.add(f"a{number}.h5ad", make_cells(1, ["a", *GENES][number % 2 :], number + 2, density=0.5))
        lab.read(dataset := lab.reload())
    assert dataset.store.budget.cached > 3 * size
    assert lab.served.drop_idle(set(), time.monotonic() + 2 * IDLE_SECONDS)
    assert dataset.store.budget.cached < 1.5 * size
    assert lab.read(dataset) == (0, 0)


def test_a_touched_source_does_not_bring_in_an_edited_table(lab, tmp_path):
    def touch():
        (lab.folder / "b.h5ad").chmod(0o600)
        table.chmod(0o600)
        with pytest.raises(Error, match="being opened again"):
            lab.served.dataset.check()

    lab.add("b.h5ad", make_cells(2))
    (table := tmp_path / "calls.csv").write_text("cell,call\nc0-0,x\nc0-1,y\n")
    lab.start(obs_file=[str(table)])
    touch()
    assert lab.served.reopen()
    table.write_text("cell,call\nc0-0,y\nc0-1,x\n")
    touch()
    with pytest.raises(Error, match=r"calls\.csv: it was changed"):
        lab.served.reopen()


def test_arrays_and_names_outlive_growth(lab):
    def read(dataset, rows):
        arrays, names = (
            list(dataset.store.scan(track, rows, threading.Event()))
            for track in (dataset.array_track("pca"), dataset.text_track("feed_name"))
        )
        values = np.concatenate([part.data.view(np.float64) for part in arrays]).reshape(-1, 2)
        np.testing.assert_array_equal(values, lab.files["b.h5ad"].obsm["pca"])
        assert [name for part in names for name in texts_of(part).to_pylist()] == list(lab.files["b.h5ad"].obs_names)
        return lab.served.caches.tally.source

    lab.add("b.h5ad", make_cells(300, GENES, 1))
    misses = read(lab.start(), None)
    lab.add("a.h5ad", NEWCOMERS["a new gene"]())
    after = lab.reload()
    assert read(after, old_rows(after)) == misses == 600


def test_rows_move_to_a_new_axis_in_memory_that_holds_them_only_once(lab):
    lab.add("b.h5ad", make_cells(12_000, 400, 1, density=0.5))
    before = lab.start(memory=7 << 20)
    lab.read(before)
    assert lab.read(before) == (0, 0)
    assert before.store.budget.cached > before.store.budget.limit / 2
    lab.add("a.h5ad", make_cells(5, ["a"], 2, density=0.9))
    after = lab.reload()
    for _ in range(5):
        assert lab.read(after, rows=old_rows(after)) == (0, 0)
    assert after.store.cached(after.matrix_track(after.layer("X")), old_rows(after)) == 12_000


def test_a_job_gets_the_dataset_that_it_began_with_until_that_is_idle(lab):
    for seed in range(4):
        lab.add(f"b{seed}.h5ad", make_cells(30, GENES, seed))
    before = lab.start()
    assert lab.reload() is before is lab.keeping_to(before)
    lab.add("a.h5ad", NEWCOMERS["a new gene"]())
    assert lab.reload() is not before
    with ThreadPoolExecutor(30) as pool:
        assert set(pool.map(lab.keeping_to, [before] * 30)) == {before}
    later = time.monotonic() + 2 * IDLE_SECONDS
    assert not lab.served.drop_idle({before}, later) and not lab.served.drop_idle(set(), later + 1)
    assert lab.served.drop_idle(set(), later + IDLE_SECONDS + 1)
    with ThreadPoolExecutor(30) as pool:
        (again,) = set(pool.map(lab.keeping_to, [before] * 30))
    assert again is not before and again.fingerprint == before.fingerprint


def test_an_idle_dataset_keeps_its_pages_for_later_jobs_but_not_those_of_sources_that_are_gone(lab):
    lab.add("b.h5ad", make_cells(300, GENES, 1))
    before = lab.start()
    lab.read(before, ["g007"])
    lab.add("a.h5ad", NEWCOMERS["a new gene"]())
    after = lab.reload()
    del lab._subset
    assert not lab.served.drop_idle(set(), time.monotonic() + 2 * IDLE_SECONDS)
    assert lab.read(after, ["g007"], old_rows(after)) == (0, 0)
    for name in list(lab.files):
        lab.add(name, make_cells(20, GENES, len(name) + 20))
    lab.reload()
    assert lab.served.drop_idle(set(), time.monotonic() + 1)
    assert after.store.budget.cached == 0


def test_ids_are_paths_and_do_not_change_as_namesakes_are_added(lab):
    lab.add("s1/matrix.h5ad", make_cells(5))
    assert [member.id for member in lab.start().members] == ["s1/matrix.h5ad"]
    lab.add("s2/matrix.h5ad", make_cells(5, seed=1))
    assert [member.id for member in lab.reload().members] == ["s1/matrix.h5ad", "s2/matrix.h5ad"]


@pytest.mark.parametrize("inner", ["", "matrix.h5ad"], ids=["folders", "files"])
def test_namesakes_under_several_paths_are_served(lab, inner):
    for seed, name in enumerate(["s1/matrix.h5ad", "s2/matrix.h5ad"]):
        lab.add(name, make_cells(5, seed=seed))
    dataset = lab.start(paths=[str(lab.folder / name / inner) for name in ("s1", "s2")])
    assert [member.id for member in dataset.members] == list(lab.files)
    with pytest.raises(Error, match=r"may be any of 's1/matrix.h5ad', 's2/matrix.h5ad'"):
        dataset.ids.one("matrix.h5ad")


def test_rows_keep_their_numbering_only_while_sources_are_added_at_the_end(lab):
    lab.add("b.h5ad", make_cells(5))
    numbering = lab.start().numbering
    lab.add("c.h5ad", make_cells(5, seed=1))
    assert lab.reload().keeps(numbering)
    lab.add("b.h5ad", make_cells(5)[::-1].copy())
    assert not lab.reload().keeps(numbering)
    numbering = lab.served.dataset.numbering
    lab.add("a.h5ad", make_cells(5, seed=2))
    assert not lab.reload().keeps(numbering)
    assert not any(map(lab.served.dataset.keeps, ["", "9" * 5_000, "-1:x", "\u0663:x"]))
