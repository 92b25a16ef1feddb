"""The README's chart: cellfeed over the socket and on one host, beside the peer that each case is compared with."""

from pathlib import Path

from benchmarks.harness import Figures
from benchmarks.suites import peers
from benchmarks.trials.transport import ONE_HOST, SOCKET

BARS = {
    "cellfeed on one host (shared memory)": "#0b3d91",
    "cellfeed over the socket": "#58a6ff",
    "the other loader, in process": "#9aa4b2",
}
BAR_HEIGHT = 0.27


def draw(cases: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cellfeed", "font.family": "sans-serif"})
    groups = [(title, case, other) for title, case, other in peers.HEADLINES if other in cases and case != peers.TLS]
    figure = Figure(figsize=(8, 0.7 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for row, (_, case, other) in enumerate(groups):
        names = peers.ours(case, ONE_HOST), peers.ours(case, SOCKET), other
        rates = [cases[name]["cells_per_second"] / 1000 for name in names]
        bars = axes.barh([row - BAR_HEIGHT, row, row + BAR_HEIGHT], rates, BAR_HEIGHT, color=list(BARS.values()))
        suffixes = "", "", f"  {other.split(',')[0]}"
        labels = [f"{rate:.0f}{suffix}" for rate, suffix in zip(rates, suffixes, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_yticks(range(len(groups)), [title for title, _, _ in groups])
    axes.invert_yaxis()
    axes.legend(bars.patches, BARS, loc="lower right", frameon=False, fontsize=9)
    axes.set_xlabel("thousand cells a second, on two cores (cellfeed: server and client together)", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
