import json
from pathlib import Path

import pytest

from tests.support import torchrun

pytestmark = pytest.mark.xdist_group("lightning")
JOB = Path(__file__).with_name("lightning_job.py")
# Each checkpoint, and the steps done before it. A whole epoch has 8 steps, and a limited one 5.
STOPS = {"module-11": 11, "module-16": 16, "module-endepoch=1": 16, "counted-endepoch=1": 16}
STOPS |= {f"{name}-{steps}": steps for name in ("limited", "bare", "endless") for steps in (7, 8, 10)}
STOPS |= {"limited-endepoch=1": 10, "bare-endepoch=1": 10}


@pytest.fixture(scope="module")
def folder(atlas, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    torchrun(2, JOB, atlas.address, folder, "unbroken", 2)
    return folder


def read(folder, stage, label, ranks):
    """The (epoch, cells) of each step over all ranks. Every validation must have seen each of its cells once."""
    seen, validated = zip(
        *(json.loads((folder / f"{stage}.{label}.{rank}.json").read_text()) for rank in range(ranks)), strict=True
    )
    assert validated[0]
    for parts in zip(*validated, strict=True):
        assert sorted(row for part in parts for row in part) == list(range(400, 491))
    return [(step[0][0], [row for _, rows in step for row in rows]) for step in zip(*seen, strict=True)]


def cells(steps):
    return [(epoch, row) for epoch, rows in steps for row in rows]


def test_a_resumed_run_sees_exactly_the_cells_of_an_unbroken_one(atlas, folder):
    whole = cells(read(folder, "unbroken", "module", 2))
    assert sorted(whole) == [(epoch, row) for epoch in range(4) for row in range(301)]
    assert [row for _, row in cells(read(folder, "unbroken", "endless", 2))] == [row for _, row in whole[:800]]
    for name in ("limited", "bare"):
        assert cells(read(folder, "unbroken", name, 2)) == [cell for i, cell in enumerate(whole) if i % 301 < 200]
    torchrun(2, JOB, atlas.address, folder, "resumed", 2, *STOPS)
    for label, done in STOPS.items():
        assert read(folder, "resumed", label, 2) == read(folder, "unbroken", label.split("-")[0], 2)[done:], label


@pytest.mark.parametrize("ranks", [3, 1])
def test_the_data_module_resumes_on_another_number_of_processes(atlas, folder, ranks):
    stops = {label: done for label, done in STOPS.items() if label.startswith("module")}
    torchrun(ranks, JOB, atlas.address, folder, f"on{ranks}", ranks, *stops)
    for label, done in stops.items():
        assert cells(read(folder, f"on{ranks}", label, ranks)) == cells(read(folder, "unbroken", "module", 2)[done:]), (
            label
        )
