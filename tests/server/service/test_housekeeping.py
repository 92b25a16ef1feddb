import subprocess
import sys

import psutil

from tests.support import eventually, write_files

FAILING_SERVER = """
import os, sys
from cellfeed_server.service.activity import Activity
from cellfeed._cli import main

def fail(self):
    raise RuntimeError("a fault in housekeeping")

Activity.tick = fail
sys.argv = ["cellfeed", "serve", sys.argv[1], "--listen=127.0.0.1:0", f"--parent={os.getppid()}"]
main()
"""
PARENT = (
    "import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', *sys.argv[1:]]).pid, flush=True); input()"
)


def test_a_fault_in_housekeeping_is_logged_and_ends_neither_it_nor_the_parent_watch(tmp_path):
    write_files(tmp_path / "data", [5])
    command, log = [sys.executable, "-c", PARENT, FAILING_SERVER, tmp_path / "data"], tmp_path / "log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as file, subprocess.Popen(command, stderr=file, **pipes) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        eventually(lambda: log.read_text().count('"housekeeping failed"') >= 2, 120)
        assert "a fault in housekeeping" in log.read_text()
        parent.kill()
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
