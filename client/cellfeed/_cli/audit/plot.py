"""An audit as a figure, with a panel for each part that has something to show."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfeed._cli.audit.measure import LEAST_COVERAGE, Trial, is_cell_type, is_origin
from cellfeed_proto.errors import Error

_MOST_BARS = 20
_MOST_FINDINGS = 8
_CHARACTERS_A_PANEL = 78
_FEWEST_ROWS = 4
_LONGEST_NAME = 36
_PANEL_INCHES = 6.5
_ROW_INCHES = 0.24
_MARGIN_INCHES = 1.5
_COLOURS = ("#1f6fb2", "#b4b4b4")  # What the stream gives, and what that is compared with.


@dataclass(frozen=True)
class _Panel:
    """Horizontal bars: for each name, a value of each of `series`."""

    title: str
    x_label: str
    y_label: str
    series: tuple[str, ...]
    bars: Mapping[str, tuple[float, ...]]
    x_end: float | None = None
    threshold: float | None = None

    @property
    def rows(self) -> int:
        return min(max(len(self.bars), _FEWEST_ROWS), _MOST_BARS)


def save_plot(figure: Any, found: dict[str, Any], trial: Trial, path: str) -> None:
    sides = ((_mixing(found), _split(found), _spread(found)), (_shares(found, trial), _genes(found)))
    stacks = [stack for side in sides if (stack := [panel for panel in side if panel])]
    if not stacks:
        raise Error("--plot has nothing to draw, as there are no labels and no matrix; give --split, or leave it out")
    height = max(sum(_MARGIN_INCHES + _ROW_INCHES * panel.rows for panel in stack) for stack in stacks)
    verdict = _verdict(found["findings"], _CHARACTERS_A_PANEL * len(stacks))
    figure.set_size_inches(_PANEL_INCHES * len(stacks), height + _ROW_INCHES * len(verdict))
    for side, stack in zip(figure.subfigures(1, len(stacks), squeeze=False).flat, stacks, strict=True):
        grid = side.add_gridspec(len(stack), height_ratios=[panel.rows for panel in stack], hspace=0.08)
        for place, panel in enumerate(stack):
            _draw(side.add_subplot(grid[place]), panel)
    heading = "\n".join([f"Audit of {found['dataset']}", *verdict])
    figure.suptitle(heading, x=0.01, horizontalalignment="left", fontsize="medium", parse_math=False)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise Error(f"--plot {path}: {error}; give a writable .png, .svg or .pdf") from None


def _verdict(findings: list[dict[str, Any]], width: int) -> list[str]:
    texts = [f"{x['severity']} ({x['kind']}): {x['message']}" for x in findings[:_MOST_FINDINGS]] or ["No findings."]
    if len(findings) > _MOST_FINDINGS:
        texts.append(f"and {len(findings) - _MOST_FINDINGS:,} more")
    return [line for text in texts for line in textwrap.wrap(text, width, subsequent_indent="    ", max_lines=3)]


def _mixing(found: dict[str, Any]) -> _Panel | None:
    worst_first = sorted(found["labels"].items(), key=lambda item: item[1]["entropy_ratio"])
    bars = {name: (x["entropy"], x["true_shuffle_entropy"]) for name, x in worst_first}
    series = ("streamed", "true shuffle")
    return _Panel("Mixing", "entropy of a batch (bits)", "column", series, bars) if bars else None


def _shares(found: dict[str, Any], trial: Trial) -> _Panel | None:
    """Cells with no label get no bar, since theirs could dwarf the rest."""
    labels = found["labels"]
    wanted = (*getattr(trial.order, "by", ()), *trial.columns, *filter(is_cell_type, labels), *labels)
    column = next((name for name in wanted if name in labels), None)
    if column is None:
        return None
    shares = sorted(labels[column]["shares"], key=lambda share: -share["selected"])
    bars = {str(x["label"]): (100 * x["streamed"], 100 * x["selected"]) for x in shares if x["label"] is not None}
    missing = sum(x["selected"] for x in shares if x["label"] is None)
    x_label = "% of cells" + (f" ({missing:.1%} have no label, and are not drawn)" if missing else "")
    return _Panel("Class shares", x_label, _shortened(column), ("streamed", "selected"), bars) if bars else None


def _split(found: dict[str, Any]) -> _Panel | None:
    shares = found["split_shares"]
    series = ("got", "asked") if all(x["asked"] for x in shares.values()) else ("got",)
    bars = {name: tuple(100 * x[key] for key in series) for name, x in shares.items()}
    return _Panel("Split", "% of cells", "part", series, bars, 100) if bars else None


def _spread(found: dict[str, Any]) -> _Panel | None:
    bars = {
        f"{column} ({x['shared']:,} of {x['labels']:,})": (100 * x["shared"] / x["labels"],)
        for column, x in sorted(found["split_labels"].items(), key=lambda item: not is_origin(item[0]))
        if x["labels"]
    }
    return _Panel("Labels on both sides", "% of labels", "column", ("shared",), bars, 100) if bars else None


def _genes(found: dict[str, Any]) -> _Panel | None:
    bars = {name: (100 * share,) for name, share in sorted(found["gene_coverage"].items(), key=lambda item: item[1])}
    x_label = "% of genes measured (left of the line is low)"
    panel = _Panel("Gene coverage", x_label, "source", ("measured",), bars, 100, 100 * LEAST_COVERAGE)
    return panel if bars else None


def _draw(axes: Any, panel: _Panel) -> None:
    names = [*panel.bars][:_MOST_BARS]
    height = 0.8 / len(panel.series)
    for place, label in enumerate(panel.series):
        centres = np.arange(len(names)) + (place + 0.5) * height - 0.4
        axes.barh(centres, [panel.bars[name][place] for name in names], height, label=label, color=_COLOURS[place])
    spare = (panel.rows - len(names)) / 2
    axes.set(xlim=(0, panel.x_end), ylim=(len(names) - 0.5 + spare, -0.5 - spare), xlabel=panel.x_label)
    axes.set_yticks(range(len(names)), [*map(_shortened, names)], parse_math=False)
    axes.set_ylabel(panel.y_label, parse_math=False)
    cut = f" ({len(names)} of {len(panel.bars):,})" if len(names) < len(panel.bars) else ""
    axes.set_title(panel.title + cut, loc="left", pad=24 if len(panel.series) > 1 else 6, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    if panel.threshold is not None:
        axes.axvline(panel.threshold, color="black", linestyle="--", linewidth=1)
    if len(panel.series) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderaxespad=0, borderpad=0.3)


def _shortened(name: str) -> str:
    """Without its middle, since names often differ only at the end."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"
