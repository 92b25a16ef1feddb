"""Only proof makes values anything but counts, and whatever needs counts then refuses them."""

import numpy as np
import pytest

import cellfeed
from cellfeed import Log1p, Normalize, Thin
from cellfeed_server.catalog.survey import judge_rows
from tests.server.checks.refusals import Shelf, normalised, refused, sample, with_values
from tests.support import Server, dense, told, whole


def forms(seed):
    cells, random = sample(seed=seed), np.random.default_rng(seed)
    x, per_cell = cells.X.toarray(), normalised(cells)
    corrected = x * random.uniform(0.8, 1, x.shape)
    return {
        "counts": (x, "counts"),
        "shared out": (x + (x > 0) * random.choice([0, 0.5, 1 / 3], x.shape, p=[0.8, 0.1, 0.1]), "counts"),
        "corrected": (corrected, "fractions"),
        "corrected by one factor": (x * 0.93, "fractions"),
        "corrected for each cell": (x * random.uniform(0.7, 1, (200, 1)), "fractions"),
        "normalised": (per_cell, "normalised"),
        "normalised to the median": (normalised(cells, np.median(x.sum(1))), "normalised"),
        "logs": (np.log1p(per_cell), "logs"),
        "logs of counts": (np.log1p(x), "logs"),
        "log2 of counts": (np.log2(1 + x), "logs"),
        "log2 per million": (np.log2(1 + 100 * per_cell), "logs"),
        "logs of some genes": (np.log1p(per_cell)[:, ::4], "logs"),
        "rounded logs": (np.log1p(per_cell).round(3), "logs"),
        "logs of corrected": (np.log1p(corrected / corrected.sum(1, keepdims=True) * 1e4), "logs"),
        "z-scores": (x - x.mean(0), "signed"),
    }


@pytest.mark.parametrize("form", forms(0))
def test_eight_cells_show_what_values_are(form):
    for seed in range(5):
        x, kind = forms(seed)[form]
        for first in range(0, 200, 8):
            assert judge_rows([row[row != 0] for row in x[first : first + 8].astype(np.float32)]).kind == kind


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    shelf, a, b = Shelf(tmp_path_factory.mktemp("values")), sample(seed=0), sample(seed=1)
    logs, corrected = (with_values(b, forms(1)[form][0]) for form in ("logs", "corrected"))
    logs.layers["counts"] = b.X
    for kind in ("h5ad", "h5ad-csc", "h5ad-dense"):
        shelf.add(f"logs {kind}", logs, kind=kind)
        shelf.add(f"mixed {kind}", a, logs, kind=kind)
        shelf.add(f"corrected {kind}", a, corrected, kind=kind)
    per_million = with_values(a, normalised(a, 1e6))
    shelf.add("fractions and logs", with_values(a, forms(0)["corrected"][0]), logs)
    shelf.add("totals", per_million, with_values(b, normalised(b)))
    shelf.add("bases", with_values(a, np.log2(1 + normalised(a))), logs)
    shelf.add("two of logs", with_values(a, forms(0)["logs"][0]), logs)
    shelf.add(
        "one of ten",
        *(with_values(sample(seed=i), forms(i)["corrected"][0]) for i in range(2, 11)),
        logs,
        kind="h5ad-csc",
    )
    shelf.add("normalised", with_values(a, normalised(a)))
    said, restored = with_values(b, np.log1p(forms(1)["corrected"][0])), a.copy()
    said.uns["log1p"] = restored.uns["log1p"] = {"base": np.e}
    shelf.add("said", said)
    shelf.add("restored", restored)
    with Server(datasets=shelf) as server:
        yield server.address


@pytest.mark.parametrize("kind", ["h5ad", "h5ad-csc", "h5ad-dense"])
def test_logs_are_refused_in_any_layout_and_fractional_counts_are_served(address, kind):
    steps = [Normalize(), Log1p()]
    with refused("not_counts", match="holds logs; the counts are in 'counts', so pass layer='counts'"):
        whole(address, f"logs {kind}", preprocess=steps)
    with refused("mixed_scales", match="'1': layer 'X' holds logs .*there.*layer = 'counts'"):
        whole(address, f"mixed {kind}")
    with told():
        x = whole(address, f"logs {kind}", layer="counts", preprocess=steps, dtype="float32")[1]["X"]
        assert whole(address, f"corrected {kind}", preprocess=steps)[0].n_cells == 400
        assert whole(address, f"mixed {kind}", where="feed_source == '1'")[0].n_cells == 200
    np.testing.assert_allclose(dense(x), forms(1)["logs"][0], rtol=1e-5)


@pytest.mark.parametrize("name", ["fractions and logs", "totals", "bases", "one of ten"])
def test_any_mix_of_scales_is_refused(address, name):
    with refused("mixed_scales"):
        whole(address, name)


def test_one_scale_is_no_mix_and_a_source_that_is_filtered_out_has_no_say(address):
    assert whole(address, "two of logs")[0].n_cells == 400
    assert whole(address, "mixed h5ad", where="feed_source == '0' and share('MT-*') < 0.9")[0].n_cells == 200


def test_a_file_is_believed_to_be_logs_unless_its_counts_were_put_back(address):
    with refused("not_counts"):
        whole(address, "said", preprocess=[Log1p()])
    assert whole(address, "restored", preprocess=[Log1p()])[0].n_cells == 200


def test_normalised_values_do_for_what_rests_on_proportions_alone(address):
    x = whole(address, "normalised", preprocess=[Normalize(100), Log1p()], where="share('MT-*') < 0.9")[1]["X"]
    np.testing.assert_allclose(dense(x), np.log1p(normalised(sample(seed=0), 100)), rtol=1e-5)
    for options in ({"preprocess": [Thin(0.5)]}, {"where": "feed_total > 100"}):
        with refused("not_counts", match="holds normalised values"):
            whole(address, "normalised", **options)


def test_filters_and_summaries_that_need_counts_refuse_logs(address):
    client = cellfeed.connect(address)
    for call in (
        lambda: whole(address, "logs h5ad", where="share('MT-*') < 0.2"),
        lambda: client.obs("logs h5ad", where="share('MT-*') < 0.2"),
        lambda: client.aggregate("logs h5ad", by="feed_source", preprocess=[Log1p()]),
    ):
        with refused("not_counts"):
            call()
