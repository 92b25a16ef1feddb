"""Follows docs/tutorial.md as a reader would. `python -m tests.docs.tutorial` writes the output into the page.

A block that comes after "as `NAME`:" is saved as that file. A `console` block is one command, then its output.
"""

import re
import shlex
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests import forks
from tests.support import ROOT, Server, free_port

PAGE = ROOT / "docs/tutorial.md"
SHOWN_ADDRESS = "127.0.0.1:50051"
STEP = re.compile(
    r"as\s`(?P<file>[\w.]+)`:\n\n```\w+\n(?P<text>.*?)^```|^```console\n\$ (?P<command>[^\n]+)\n(?P<output>.*?)^```",
    re.M | re.S,
)
RUN_SCRIPT = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"


def follow(clone):
    """Does each step in `clone`/tutorial, and returns the page with what the commands printed."""
    folder, address = clone / "tutorial", f"127.0.0.1:{free_port()}"
    folder.mkdir()
    (clone / "examples").symlink_to(ROOT / "examples")

    def do(step):
        if step["file"]:
            (folder / step["file"]).write_text(step["text"].replace(SHOWN_ADDRESS, address))
            return step[0]
        program, *arguments = shlex.split(step["command"].replace(SHOWN_ADDRESS, address))
        if arguments[:2] == ["serve", "--config"]:
            servers.close()
            files = {
                flag[2:].replace("-", "_"): folder / name
                for flag, name in zip(arguments[1::2], arguments[2::2], strict=True)
            }
            server = servers.enter_context(Server(**files, listen=address))
            output = f"listening on {server.address}\n"
        else:
            output = printed(program, arguments, folder)
        output = output.replace(address, SHOWN_ADDRESS).replace(f"{folder.resolve()}/", "")
        return f"```console\n$ {step['command']}\n{output}```"

    with ExitStack() as servers:
        return STEP.sub(do, PAGE.read_text())


def printed(program, arguments, folder):
    if program == "cat":
        return (folder / arguments[0]).read_text()
    if program == "python":
        imports, call = forks.CLIENT, ["-c", RUN_SCRIPT]
    else:
        imports, call = forks.SERVER if arguments[0] == "inspect" else forks.CLIENT, ["-m", program]
    result = forks.run_forked(imports, [sys.executable, *call, *arguments], 170, cwd=folder)
    assert result.returncode == 0, f"{program} {shlex.join(arguments)}\n{result.stderr[-3000:]}"
    return "".join(f"{line.rstrip()}\n" for line in (result.stdout + result.stderr).rstrip().splitlines())


def outputs(page):
    return {step["command"]: step["output"] for step in STEP.finditer(page) if step["command"]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as clone:
        PAGE.write_text(follow(Path(clone)))
