from pathlib import Path
from typing import Any


def draw(cases: dict[str, dict[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cellfeed", "font.family": "sans-serif"})
    names = sorted(cases, key=lambda name: cases[name]["cells_per_second"])
    rates = [cases[name]["cells_per_second"] / 1000 for name in names]
    figure = Figure(figsize=(8, 0.36 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, rates, color=["#1f6feb" if name.startswith("cellfeed") else "#9aa4b2" for name in names])
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set_xlabel("thousand cells a second, on two cores (cellfeed: server and client together, over gRPC)")
    axes.xaxis.label.set_fontsize(8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
