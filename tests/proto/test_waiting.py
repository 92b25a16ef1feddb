"""What a terminal shows during a wait, through real processes."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from cellfeed import _terminal as waiting

TINY = "from cellfeed_proto.native import kernel\n\n@kernel\ndef double(x):\n    return 2 * x\n"
# The second listener holds the compilation until the test has seen what it waits for.
COMPILE = """
import sys, tiny
from cellfeed import _terminal
_terminal.show_compiling()
from numba.core import event
class Hold(event.Listener):
    def on_start(self, event): sys.stdin.read()
    def on_end(self, event): pass
event.register("numba:compile", Hold())
print(tiny.double(21))
"""
COMMAND = """
import sys
from cellfeed import _terminal as waiting
with waiting.command():
    sys.stdin.read()
    print("done", file=sys.stderr)
"""
RELAY = """
import sys, threading
from cellfeed import _local
_local._relay(sys.stdin, threading.Event(), [])
"""
ERASED = b"\r\x1b[K\r"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/__init__.py").write_text(TINY)

    def start(program, stderr, **more):
        env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache"), "TERM": "xterm", **more}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        return subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=env, **pipes)

    return start


def on_a_terminal(start, program, awaited, given=b""):
    """Closes the program's input once the terminal shows `awaited`. Returns its output and all that was shown."""
    ours, theirs = pty.openpty()
    with start(program, theirs) as process, open(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        os.write(process.stdin.fileno(), given)
        shown = b""
        while awaited not in shown:
            shown += terminal.read(4096)
        output, _ = process.communicate()
        with suppress(OSError):  # Linux ends a terminal with an error.
            while more := terminal.read(4096):
                shown += more
    assert process.returncode == 0, shown
    return output, shown


def test_compiling_shows_on_a_terminal_and_is_erased(start):
    output, shown = on_a_terminal(start, COMPILE, b"compiling kernels")
    assert output == b"42\n" and shown.endswith(ERASED)


def test_compiling_adds_nothing_to_a_pipe(start):
    assert start(COMPILE, subprocess.PIPE).communicate() == (b"42\n", b"")


def test_a_servers_compiling_shows_on_its_parents_terminal(start):
    _, told = start(COMPILE, subprocess.PIPE, **{waiting.TELL_PARENT: "1"}).communicate()
    begins, _ = told.splitlines(keepends=True)
    _, shown = on_a_terminal(start, RELAY, b"the server is compiling kernels", begins)
    assert shown.endswith(ERASED)


def test_a_quiet_command_says_that_it_works_until_it_prints(start):
    output, shown = on_a_terminal(start, COMMAND, b"cellfeed: working")
    assert output == b"" and ERASED + b"done" in shown
