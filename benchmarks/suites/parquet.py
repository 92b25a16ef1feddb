"""A first epoch from Parquet, beside pyarrow's own scan and Hugging Face datasets."""

from benchmarks import parquet_data
from benchmarks.harness import Figures, alternate, best, ratio, trial
from benchmarks.markdown import grid, median_of, spread, times

OURS = "cellfeed, shuffled"
SCANS = {"pyarrow.dataset's scanner": "scanner", "pyarrow, a thread for each file": "thread a file"}
BATCHES = (128, 1_000)


def _measure(layout: str) -> Figures:
    files = {"path": parquet_data.atlas(layout), "columns": parquet_data.LISTS[layout]}
    settings = {
        name: best(f"parquet-{layout}", trial("arrow_scan", **files), [{"reader": reader, "rows": n} for n in BATCHES])
        for name, reader in SCANS.items()
    }
    cases = alternate(
        {
            OURS: trial("ours", path=files["path"], with_query=True),
            **{name: trial("arrow_scan", **files, **chosen) for name, chosen in settings.items()},
            "datasets, shuffled": trial("peer_datasets", **files),
        }
    )
    return {"cases": cases, "settings": settings, "ratios": {name: ratio(cases, OURS, name) for name in SCANS}}


def run() -> Figures:
    return {layout: _measure(layout) for layout in parquet_data.LISTS}


def table(figures: Figures) -> list[str]:
    layouts = {layout: figures[layout] for layout in parquet_data.LISTS}
    first = next(iter(layouts.values()))["cases"]
    rows = [[name, *(spread(one["cases"][name]) for one in layouts.values())] for name in first]
    rows += [[f"cellfeed over {name}", *(times(one["ratios"][name]) for one in layouts.values())] for name in SCANS]
    rows.append(["Server peak, MB", *(f"{one['cases'][OURS]['server_peak_mb']:,.0f}" for one in layouts.values())])
    return [grid(["Cells/s", *(f"As {layout}" for layout in layouts)], rows), median_of(first)]
