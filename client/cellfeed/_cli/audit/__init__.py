"""`cellfeed audit`: a dry run of a stream, from obs alone, and a verdict on it."""

from typing import Any

import click

from cellfeed._cli import report
from cellfeed._cli.audit.findings import verdict
from cellfeed._cli.audit.measure import DryRun, Trial
from cellfeed._cli.audit.plot import save_plot
from cellfeed._cli.audit.text import show_audit
from cellfeed._cli.common import allowing, cells, ordered, parts_of, remote
from cellfeed._connection import Connection
from cellfeed._options import Split
from cellfeed_proto.errors import Error, need


@remote
@cells
@ordered
@allowing
@click.option(
    "--label",
    "columns",
    multiple=True,
    metavar="COLUMN",
    help="A column to audit, and to keep on one side of a split. [default: all with labels]",
)
@click.option("--batch-size", default=512, show_default=True)
@click.option("--world-size", default=1, show_default=True)
@click.option("--drop-last", is_flag=True)
@click.option("--seed", default=0, help="Of the order.")
@click.option("--split", metavar="PARTS", help="train=0.9,val=0.1, or the parts as JSON. The first one is streamed.")
@click.option("--split-by", multiple=True, metavar="COLUMN", help="What to keep in one part. Repeat it for several.")
@click.option("--split-seed", default=0, help="Of the split.")
@click.option("--genes", metavar="FILE", help="Gene names, in a column or a row, whose coverage to check.")
@click.option(
    "--max-length", type=click.IntRange(1), help="The most tokens a cell. Shows the padding, as --bucket-by does."
)
@click.option("--cells", "most", type=click.IntRange(1), default=1_000_000, show_default=True, help="The most to draw.")
@click.option("--plot", metavar="FILE", help="Draw the report as a PNG, SVG or PDF.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if there is a finding.")
def audit(
    connection: Connection, as_json: bool, plot: str | None, strict: bool, split: str | None,
    split_by: tuple[str, ...], split_seed: int, **options: Any,
) -> None:  # fmt: skip
    """List what a trainer would be refused for, and check mixing, class shares, splits and gene coverage."""
    figures = need("matplotlib.figure", "plot", "--plot") if plot else None
    if split and not split_by:
        raise Error("--split needs --split-by: a column such as the donor, or feed_name to split cell by cell")
    if (split_by or split_seed) and not split:
        raise Error(f"{'--split-by' if split_by else '--split-seed'} needs the parts; give --split")
    parts = parts_of(split) if split else {}
    splits = {name: Split(name, parts, split_by, split_seed) for name in parts}
    trial = Trial(splits=splits, split_by=split_by, **options)
    run = DryRun(connection, trial)
    found = run.numbers()
    found["findings"] = verdict(run.told, run.allowed, found, trial)
    if figures is not None and plot:
        save_plot(figures.Figure(layout="constrained"), found, trial, plot)
    (report.show_json if as_json else show_audit)(found)
    if strict and found["findings"]:
        click.get_current_context().exit(1)
