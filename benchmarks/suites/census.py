"""A store with the Census's tiles, ten times the server's memory, with no disk cache."""

from pathlib import Path

from benchmarks import data
from benchmarks.harness import Figures, alternate, once, ratio, trial
from benchmarks.markdown import grid, median_of, spread, times
from cellfeed_server.synthetic import plate

CELLS, DENSITY = 400_000, 100
_LAYOUT = {"dims": {name: {"tile": 2_048} for name in ("soma_dim_0", "soma_dim_1")}, "capacity": 65_536}
_SEQUENTIAL, _AUTO = "Sequential()", 'Shuffle("auto")'


def _store() -> Path:
    def fill(folder: Path) -> int:
        import tiledbsoma.io

        config = {"tiledb": {"create": {**_LAYOUT, "allows_duplicates": True}}}
        cells = plate(0, CELLS, data.GENES, DENSITY)
        tiledbsoma.io.from_anndata(str(folder / "store"), cells, "RNA", platform_config=config)
        return sum(file.stat().st_size for file in (folder / "store/ms/RNA/X").rglob("*") if file.is_file())

    return data._folder("census", fill) / "store"


def run() -> Figures:
    store, stored = _store(), once("census", int)
    orders = {_SEQUENTIAL: ("Sequential",), _AUTO: ("Shuffle", "auto")}
    server = {"memory": stored // 10}
    cases = alternate({name: trial("ours", path=store, server=server, order=order) for name, order in orders.items()})
    return {"cases": cases, "stored_mb": stored / 1e6, "ratio": ratio(cases, _AUTO, _SEQUENTIAL)}


def table(figures: Figures) -> list[str]:
    cases, stored = figures["cases"], figures["stored_mb"]
    rows = [[f"`{name}`", spread(case), times(case["source_mb"] / stored)] for name, case in cases.items()]
    return [
        grid(["Order", "Cells/s", "Bytes read, over those stored"], rows),
        f"{CELLS:,} cells with {DENSITY} non-zeros each take {stored:.0f} MB. The shuffle runs at "
        f"{times(figures['ratio'])} the sequential scan's rate. {median_of(cases)}",
    ]
