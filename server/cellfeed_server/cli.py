"""`cellfeed serve` and `cellfeed inspect`. This module imports without the server's extra, so that it can name it."""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import click

from cellfeed_proto.errors import Error, need
from cellfeed_server import helpers, startup

if TYPE_CHECKING:
    from cellfeed_server.config.settings import Config

_MANY, _FLAG = {"multiple": True}, {"is_flag": True, "default": None}
_DATASET_OPTIONS: list[tuple[str, str, dict[str, Any]]] = [
    ("--config", "A cellfeed.toml, for several named datasets.", {"metavar": "FILE"}),
    ("--name", "The dataset's name. [default: from the first PATH]", {}),
    ("--manifest", "A CSV or JSON list of sources.", {"metavar": "FILE"}),
    ("--skip-bad", "Log and leave out sources that cannot be read.", _FLAG),
    ("--allow", "A finding to serve every query despite.", {"metavar": "CODE", **_MANY}),
    ("--join", "How genes are joined: union or intersection. [default: union]", {}),
    ("--ids", "Name sources by path from the PATH given, or by file name: path or name. [default: path]", {}),
    ("--obs-file", "A CSV or Parquet table of cells, or a folder from predict.", {"metavar": "FILE", **_MANY}),
    ("--obs-key", "Its column of cell names.", {}),
    ("--layer", "The stored layer to serve as X.", {}),
    ("--gene-key", "The var column that names genes.", {}),
    ("--feature-types", "A 10x feature type to serve, or all.", _MANY),
    ("--modality", "The modality of MuData, or the 10x feature type, that is X.", {}),
    ("--genome", "The genome of a 10x file or Matrix Market folder.", {}),
    ("--measurement", "The measurement of a SOMA store.", {}),
    ("--timestamp", "Read SOMA and TileDB as of this time, in milliseconds.", {}),
    ("--attribute", "The attribute of a TileDB array.", {}),
    ("--gene-column", "The Parquet column that lists each cell's gene tokens.", {}),
    ("--value-column", "The Parquet column that lists their values.", {}),
    ("--name-column", "The Parquet column that names cells.", {}),
    ("--cell-table", "A Matrix Market file's table of cells.", {"metavar": "FILE"}),
    ("--gene-table", "Its table of genes, or a Parquet table with a row for each gene token.", {"metavar": "FILE"}),
    ("--token-column", "That Parquet table's column of tokens.", {}),
    ("--marker-token", "A token that begins each cell and is no gene, or none.", {}),
    ("--numeric", "A text column to read as numbers.", _MANY),
    ("--gene-map", "A table of old and new gene names.", {"metavar": "FILE"}),
    ("--rename", "An obs column to serve under another name.", {"metavar": "OLD=NEW", **_MANY}),
    ("--constants", "An obs column with one label.", {"metavar": "COLUMN=LABEL", **_MANY}),
    ("--relabel", "A table of a column's old and new labels.", {"metavar": "COLUMN=FILE", **_MANY}),
    ("--tiledb-config", "A TileDB setting.", {"metavar": "KEY=VALUE", **_MANY}),
    ("--s3-endpoint", "The URL of an S3-compatible server.", {}),
    ("--s3-region", "The bucket's region.", {}),
    ("--s3-anonymous", "Read a public S3 or Google Cloud bucket without credentials.", _FLAG),
    (
        "--requester-pays",
        "Pay for reading a bucket: the project to bill on Google Cloud, or true on S3.",
        {"metavar": "PROJECT|true"},
    ),
]
_SERVER_OPTIONS: list[tuple[str, str, dict[str, Any]]] = [
    ("--listen", "Port 0 picks a free one. [default: 127.0.0.1:50051]", {"metavar": "HOST:PORT"}),
    ("--memory", "For cache, windows and frames. [default: half of what is allowed]", {"metavar": "SIZE"}),
    ("--cache-dir", "A folder on local disk for the second cache level.", {"metavar": "DIR"}),
    ("--cache-size", "Its limit. [default: half of the free disk]", {"metavar": "SIZE"}),
    (
        "--scratch-size",
        "With no --cache-dir, the limit of the rows kept in TMPDIR. [default: half of the free disk]",
        {"metavar": "SIZE"},
    ),
    ("--threads", "Reads at a time for one job. [default: cores + 1]", {"metavar": "N"}),
    ("--metrics", "Serve Prometheus metrics over HTTP.", {"metavar": "[HOST:]PORT"}),
    ("--health", "Serve health checks alone on a second port, with no TLS.", {"metavar": "[HOST:]PORT"}),
    ("--credentials", "A folder that `cellfeed credentials` made: tokens, and a certificate.", {"metavar": "DIR"}),
    ("--token-file", "A token on each line, then any datasets it is limited to.", {"metavar": "FILE"}),
    ("--tls-cert", "The server's certificate chain, as PEM.", {"metavar": "FILE"}),
    ("--tls-key", "Its private key.", {"metavar": "FILE"}),
    ("--tls-client-ca", "Require client certificates signed by this authority.", {"metavar": "FILE"}),
    ("--no-auth", "With no tokens or mutual TLS, admit everyone, and not only your own user.", _FLAG),
    ("--no-tls", "Let an address other than loopback carry tokens and cells in clear.", _FLAG),
    ("--drain", "How long SIGTERM waits for open streams. [default: 5]", {"metavar": "SECONDS"}),
]


class Terminal(Protocol):
    """The output that the `cellfeed` command gives its subcommands, as click's context object."""

    def progress(self, title: str) -> AbstractContextManager[Callable[[int, int], None]]: ...
    def show_compiling(self) -> None: ...
    def idle(self) -> None: ...
    def show_json(self, data: object) -> None: ...
    def show_description(self, data: dict[str, Any]) -> None: ...


def _options(options: list[tuple[str, str, dict[str, Any]]]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for flag, text, settings in reversed(options):
            command = click.option(flag, help=text, **settings)(command)
        return command

    return decorate


def _configure(paths: tuple[str, ...], flags: dict[str, Any]) -> "Config":
    """The config file, if any, with the flags laid over it."""
    for module in ("h5py", "hdf5plugin", "imagecodecs", "pydantic", "urllib3", "uvloop", "grpc_health"):
        need(module, "server", "serving data")
    from cellfeed_server.config.options import split_secrets
    from cellfeed_server.config.settings import Config, DatasetConfig, ServerConfig, read_config, validated
    from cellfeed_server.migrations import upgraded_datasets

    given: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in flags.items()
        if value not in (None, ())
    }
    file, name = given.pop("config", None), given.pop("name", None)
    for key in given.keys() & {"tiledb_config", "rename", "constants", "relabel"}:
        if not all("=" in setting for setting in given[key]):
            raise Error(f"--{key.replace('_', '-')} takes KEY=VALUE")
        given[key] = dict(setting.split("=", 1) for setting in given[key])
    server = {key: given.pop(key) for key in list(given) if key in ServerConfig.model_fields}
    validated(ServerConfig, server, "options")
    validated(DatasetConfig, given, "options")

    data = read_config(file) if file else {}
    datasets = upgraded_datasets(data)
    if paths or "manifest" in given:
        first, _ = split_secrets(paths[0] if paths else given["manifest"])
        stem = os.path.basename(os.path.abspath(first)).split(".")[0]
        name = name or (stem if len(paths) < 2 and stem and not any(char in stem for char in "*?[") else "default")
        if name in datasets:
            raise Error(f"{file} already has a dataset {name!r}; give the paths another --name")
        datasets[name] = {"paths": list(paths), **given}
    elif not datasets:
        raise Error("there is nothing to serve; give a PATH, a --manifest, or a --config with a [datasets.NAME] table")
    elif name is not None:
        raise Error("--name names the dataset given as PATH; a config file names its own")
    else:
        datasets = {key: {**entry, **given} for key, entry in datasets.items()}
    return validated(Config, {"server": {**data.get("server", {}), **server}, "datasets": datasets}, file or "options")


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@_options(_DATASET_OPTIONS + _SERVER_OPTIONS)
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
@click.option("--parent", type=int, hidden=True, help="Stop when this process, the parent, is gone.")
@click.pass_obj
def serve(terminal: Terminal, /, paths: tuple[str, ...], log_level: str, parent: int | None, **flags: Any) -> None:
    """Serve files, stores, folders, globs or URLs.

    The formats are H5AD, AnnData Zarr, 10x HDF5, Matrix Market, loom, Parquet, HDF5 tables, SOMA, TileDB and cellarr.
    A URL begins with s3://, gs://, https:// or http://.
    """
    helpers.FOR_FILES.start()
    with startup.importing():
        _configure(paths, flags)
        from cellfeed_server.service import logs, server

    logs.configure(log_level)
    terminal.show_compiling()
    server.run(lambda: _configure(paths, flags), parent, terminal.progress, terminal.idle)
    # A thread may be deep in a read that cannot be interrupted, and nothing is left to save.
    for kind in helpers.EVERY_KIND:
        kind.end_all()
    sys.stdout.flush()
    os._exit(0)


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@_options(_DATASET_OPTIONS)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--write-config", "draft", metavar="FILE", help="Draft a commented cellfeed.toml as this new file.")
@click.pass_obj
def inspect(terminal: Terminal, /, paths: tuple[str, ...], as_json: bool, draft: str | None, **flags: Any) -> None:
    """Say what would be served and what is wrong, with no server."""
    helpers.FOR_FILES.start()
    config = _configure(paths, flags)
    from cellfeed_proto.channel import plain
    from cellfeed_server.checks.describe import describe
    from cellfeed_server.checks.draft import refuse_existing, write_config
    from cellfeed_server.dataset import served as serving
    from cellfeed_server.service import host, logs
    from cellfeed_server.store.store import Store

    terminal.show_compiling()
    logs.configure("error")
    if draft is not None:
        refuse_existing(draft)
    store = Store(config.server.memory or host.default_memory(), threads=1)  # The budget decides what opens.
    found, faults, described = [], [], []
    for name, entry in config.datasets.items():
        with terminal.progress(f"opening {name}") as advance:
            served = serving.serve(name, entry, store, advance, keep_going=True)
        description = describe(served.dataset)
        found.append(plain(description))
        if draft is not None:
            described.append((served, description))
        if not entry.skip_bad:
            faults += served.skipped
    if as_json:
        terminal.show_json(found[0] if len(found) == 1 else found)
    for description in [] if as_json else found:
        terminal.show_description(description)
    if draft is not None:
        with terminal.progress(f"drafting {draft}"):
            written = " and ".join(write_config(draft, config, described))
        click.echo(f"wrote {written}; check it, then run: cellfeed serve --config {shlex.quote(draft)}", err=as_json)
    elif not as_json and not flags["config"] and any(description["findings"] for description in found):
        click.echo("next: add --write-config cellfeed.toml to draft the layer, gene_key and rename options")
    if faults:
        raise faults[0]
