"""Python child processes that start at once, as copies of a template that has done their imports.

A copy is a real child of the test's process, to be signalled, killed and waited for. It has the template's hash seed,
and whatever the libraries took from the environment on import. A test of either, or of start-up, uses `subprocess`.
"""

import ctypes
import functools
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
# What a template has imported. Each is a function of tests/template.py.
NUMBA = "import_numba"
SERVER = "import_server"
CLIENT = "import_client"


@functools.cache
def _template(imports):
    """The socket of a template, which ends when this process does, and the process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", Path(__file__).with_name("template.py"), str(theirs.fileno()), imports]
    with theirs:
        # A copy's sys.stdout keeps the template's idea of what it writes to, so that is a pipe too.
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        return ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], **pipes)


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class Forked(subprocess.Popen):
    """`Popen` for a command `python -m` or `python -c`. Only Linux lets a process adopt, so others start it anew."""

    _one_at_a_time = threading.Lock()

    def __init__(self, imports, command, **options):
        self._imports = imports
        super().__init__(command, **options)

    def _execute_child(self, command, *settings):
        if sys.platform != "linux":
            return super()._execute_child(command, *settings)
        cwd, env, pipes = settings[4], settings[5], settings[9:15]
        streams = [number if end == -1 else end for number, end in enumerate((pipes[0], pipes[3], pipes[5]))]
        request = {"arguments": command[1:], "cwd": cwd or os.getcwd(), "env": dict(env or os.environ)}
        adopted, tell = os.pipe()
        with self._one_at_a_time, _adopting_orphans():
            template, _ = _template(self._imports)
            socket.send_fds(template, [json.dumps(request, default=str).encode()], [*streams, adopted])
            self.pid, self._child_created = int(template.recv(32)), True
            assert template.recv(32) == b"adopted"
        os.write(tell, b"\n")
        os.close(tell)
        os.close(adopted)
        self._close_pipe_fds(*pipes)


def python(imports, program, *arguments, **options):
    """Starts `python -c program`."""
    return Forked(imports, [sys.executable, "-c", program, *arguments], **options)


def run_forked(imports, command, timeout, **options):
    """As `subprocess.run`, with the output captured as text."""
    with Forked(imports, command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)
