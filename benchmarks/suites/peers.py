"""cellfeed beside other loaders, each at the best of its settings."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, best, call, once, ratio, trial

WARM, DISK = "cellfeed, warm RAM", "cellfeed, warm disk cache"
PLAIN, GZIP = "cellfeed, first epoch, plain", "cellfeed, first epoch, gzip"
ANNBATCH, CELLSTREAM = "annbatch (converted)", "cellstream (converted)"


def environment(name: str, version: str, *packages: str) -> Path:
    """A peer's own Python."""

    def make() -> None:
        pyenv = sorted(glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}*/bin/python")))
        python = (
            sys.executable
            if sys.version.startswith(version)
            else pyenv[-1]
            if pyenv
            else shutil.which(f"python{version}")
        )
        if python is None:
            raise SystemExit(f"{name} needs python{version} on the PATH")
        subprocess.run([python, "-m", "venv", WORK / f"env-{name}"], check=True)
        subprocess.run([WORK / f"env-{name}/bin/pip", "install", "--quiet", *packages], check=True)

    once(f"env-{name}", make)
    return WORK / f"env-{name}/bin/python"


def run() -> Figures:
    plain, gzip = data.plain(), data.gzip()
    peers, notes = {}, {}
    converted = {
        ANNBATCH: (
            environment("annbatch", "3.12", "annbatch[zarrs]==0.3.1"),
            [{"chunk": chunk, "window": window} for chunk in (64, 512) for window in (2_048, 16_384)],
        ),
        CELLSTREAM: (
            environment("cellstream", "3.11", "cellstream==0.11.0"),
            [{"callers": callers, "ascending": ascending} for callers in (1, 2) for ascending in (False, True)],
        ),
    }
    for title, (python, grid) in converted.items():
        name = title.split()[0]
        base = trial(
            f"peer_{name}", python, store=WORK / f"{name}.zarr" if name == "annbatch" else WORK / f"{name}.csad"
        )
        notes[title] = once(f"store-{name}", lambda base=base: base(convert=plain))
        notes[title]["settings"] = settings = best(name, base, grid)
        peers[title] = trial(*base.args, **base.keywords, **settings)
    for name, path in (("plain", plain), ("gzip", gzip)):
        grid = [{"workers": workers, "slices": True} for workers in (0, 2)]
        grid += [{"workers": workers, "slices": False} for workers in (2, 0, 3)]
        settings = best(f"scdataset-{name}", trial("peer_scdataset", path=path), grid)
        peers[f"scDataset, {name}"] = trial("peer_scdataset", path=path, **settings)
        notes[f"scDataset, {name}"] = {"settings": settings}

    on_disk = {"memory": data.packed_bytes() // 4, "cache_dir": WORK / "cache"}
    call("ours", path=plain, server=on_disk)
    ours = {
        WARM: trial("ours", path=plain, order=("Shuffle", 1), epochs_before=1, epochs=4),
        DISK: trial("ours", path=plain, server=on_disk, epochs=2),
        PLAIN: trial("ours", path=plain),
        GZIP: trial("ours", path=gzip),
    }
    cases = {name: {**figures, **notes.get(name, {})} for name, figures in alternate({**ours, **peers}).items()}
    pairs = [(WARM, CELLSTREAM), (WARM, ANNBATCH), (DISK, ANNBATCH), (PLAIN, ANNBATCH), (PLAIN, "scDataset, plain")]
    pairs += [(GZIP, ANNBATCH), (GZIP, "scDataset, gzip")]
    return {
        "cases": cases,
        "ratios": {f"{one} / {other}": ratio(cases, one, other) for one, other in pairs},
        "wire_bytes_per_non_zero": round(cases[PLAIN]["wire_bytes_per_cell"] * data.CELLS / data.entries(), 3),
    }
