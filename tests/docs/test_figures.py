"""The docs' figures are those of benchmarks/results.json."""

from benchmarks import docs
from benchmarks.harness import load_results


def test_the_docs_are_written_from_the_results():
    for page, text in docs.pages(load_results()).items():
        assert page.read_text() == text, f"{page.name} is out of date; run `python -m benchmarks --docs`"


def test_each_published_suite_has_one_region():
    regions = [name for page in docs.PAGES for name in docs.REGION.findall(page.read_text())]
    assert sorted(regions) == sorted(docs.WRITERS)


def test_every_region_has_figures():
    assert {name for _, needed in docs.WRITERS.values() for name in needed} <= set(load_results())


def test_a_new_result_reaches_its_table():
    results = load_results()
    results["network"] = {
        "machine": "an abacus",
        "a pigeon": {
            "cells_per_second": 12_345,
            "range": [9_870, 1_200_000],
            "runs": 3,
            "share_of_time_waiting_at_100_ms_a_step": 0.25,
        },
    }
    text = "".join(docs.pages(results).values())
    assert (
        "| a pigeon | 12k (9.9k to 1.20M) | 25.0% |\n\nMedians of 3 runs.\n\n*Suite `network`, on an abacus.*" in text
    )
