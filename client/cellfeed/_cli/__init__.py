"""The `cellfeed` command. Subcommands load when asked for, and the server's come through entry points."""

import gc
import importlib
import json
import os
import sys
from importlib.metadata import entry_points

import click

from cellfeed import __version__
from cellfeed import _terminal as terminal
from cellfeed._local import PIPED
from cellfeed_proto.errors import Error

_OWN = {
    "ls": "commands",
    "describe": "commands",
    "status": "commands",
    "warm": "commands",
    "audit": "audit",
    "bench": "commands",
    "demo": "demo",
    "credentials": "commands",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_OWN, *entry_points(group="cellfeed.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _OWN:
            return getattr(importlib.import_module(f"{__name__}.{_OWN[cmd_name]}"), cmd_name)
        return next((entry.load() for entry in entry_points(group="cellfeed.commands", name=cmd_name)), None)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="cellfeed")
@click.pass_context
def cellfeed(context: click.Context) -> None:
    """Serve single-cell data to trainers, from files read in place."""
    context.obj = importlib.import_module(f"{__name__}.report")  # For the server's commands, which may not import it.


def _arguments() -> list[str]:
    if sys.argv[-1] == PIPED:
        return [*sys.argv[1:-1], *json.loads(sys.stdin.readline())]
    return sys.argv[1:] or ["--help"]


def main() -> None:
    try:
        with terminal.command():
            status = cellfeed.main(_arguments(), "cellfeed", standalone_mode=False)
    except click.ClickException as error:
        _fail(error.format_message() + " (see --help)", 2)
    except Error as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)
    else:
        gc.freeze()  # Collecting numba's and torch's objects at exit would be a silent wait of its own.
        sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str, status: int) -> None:
    line = "".join(char if char.isprintable() else " " for char in message)
    sys.stdout.flush()
    print(f"error: {line}", file=sys.stderr, flush=True)
    # Native threads of a failed start may still be busy, and could spoil an orderly exit.
    os._exit(status)
