"""Released code, from git history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("client", "server", "proto")
RELEASES = ["dde80ec", "16db584"]  # The oldest first.


def unpacked(commit, folder):
    """A release's tree under `folder`, where it is kept between runs with the kernels that it has compiled."""
    tree = folder / commit
    if not (tree / "unpacked").exists():
        archive = subprocess.run(["git", "archive", commit, *PACKAGES], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"this needs the whole git history: {archive.stderr.decode()}"
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(tree, filter="data")
        (tree / "unpacked").touch()
    return tree


def importing(tree):
    """The environment in which Python imports cellfeed from a tree."""
    return {"PYTHONPATH": os.pathsep.join(str(tree / package) for package in PACKAGES)}
