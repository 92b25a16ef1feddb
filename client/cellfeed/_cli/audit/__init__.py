"""`cellfeed audit`: a dry run of a stream, from obs alone, and a verdict on it."""

from typing import Any

import click

from cellfeed._cli import report
from cellfeed._cli.audit.findings import verdict
from cellfeed._cli.audit.measure import DryRun, Trial
from cellfeed._cli.audit.plot import save_plot
from cellfeed._cli.audit.text import show_audit
from cellfeed._cli.common import allowing, ordered, remote, selecting
from cellfeed._connection import Connection
from cellfeed_proto.errors import need


@remote
@selecting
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
@click.option("--genes", metavar="FILE", help="Gene names, in a column or a row, whose coverage to check.")
@click.option(
    "--max-length", type=click.IntRange(1), help="The most tokens a cell. Shows the padding, as --bucket-by does."
)
@click.option("--cells", "most", type=click.IntRange(1), default=1_000_000, show_default=True, help="The most to draw.")
@click.option("--plot", metavar="FILE", help="Draw the report as a PNG, SVG or PDF.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if there is a finding.")
def audit(connection: Connection, as_json: bool, plot: str | None, strict: bool, **options: Any) -> None:
    """List what a trainer would be refused for, and check mixing, class shares, splits and gene coverage."""
    figures = need("matplotlib.figure", "plot", "--plot") if plot else None
    trial = Trial(**options)
    run = DryRun(connection, trial)
    found = run.numbers()
    found["findings"] = verdict(run.told, run.allowed, found, trial)
    if figures is not None and plot:
        save_plot(figures.Figure(layout="constrained"), found, trial, plot)
    (report.show_json if as_json else show_audit)(found)
    if strict and found["findings"]:
        click.get_current_context().exit(1)
