"""cellfeed beside other loaders, each at the best of its settings."""

import glob
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, best, call, once, ratio, trial
from benchmarks.markdown import grid, median_of, rate, spread, times
from benchmarks.trials.transport import ONE_HOST, SOCKET, TITLES
from tests.network import certificates

WARM, DISK, REAL = "warm RAM", "warm disk cache", "warm RAM, real counts"
TLS = "warm RAM, with TLS"
PLAIN, GZIP = "first epoch, plain", "first epoch, gzip"
DEFAULT_WINDOW = {PLAIN: f"{PLAIN}, default window", GZIP: f"{GZIP}, default window"}
ANNBATCH, CELLSTREAM, CELLSTREAM_REAL = "annbatch", "cellstream", "cellstream, real counts"
SCDATASET_PLAIN, SCDATASET_GZIP, INFLATE = "scDataset, plain", "scDataset, gzip", "inflate alone"
PAIRS = [
    (WARM, CELLSTREAM), (TLS, CELLSTREAM), (REAL, CELLSTREAM_REAL), (WARM, ANNBATCH), (DISK, ANNBATCH),
    (PLAIN, SCDATASET_PLAIN), (DEFAULT_WINDOW[PLAIN], SCDATASET_PLAIN), (PLAIN, ANNBATCH),
    (GZIP, SCDATASET_GZIP), (DEFAULT_WINDOW[GZIP], SCDATASET_GZIP), (GZIP, ANNBATCH), (GZIP, INFLATE),
]  # fmt: skip
HEADLINES = [
    ("From warm RAM", WARM, CELLSTREAM),
    ("From warm RAM, with TLS", TLS, CELLSTREAM),
    ("From warm RAM, real counts", REAL, CELLSTREAM_REAL),
    ("From a warm disk cache", DISK, ANNBATCH),
    ("First epoch, plain H5AD", PLAIN, SCDATASET_PLAIN),
    ("First epoch, gzip H5AD", GZIP, SCDATASET_GZIP),
]
ANNBATCH_RELEASE = "annbatch[zarrs]==0.3.1"
ANNBATCH_SETTINGS = [{"chunk": chunk, "window": window} for chunk in (64, 512) for window in (2_048, 16_384)]
Peer = tuple["partial[Figures]", Figures]  # Its trial at its best settings, and what was noted on the way.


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


def converted(base: "partial[Figures]", source: Path, choices: list[dict[str, Any]]) -> Peer:
    name = base.keywords["store"].stem
    seconds = once(f"store-{name}", lambda: base(convert=source))["conversion_seconds"]
    settings = best(name, base, choices)
    return partial(base, **settings), {"conversion_seconds": seconds, "settings": settings}


def annbatch() -> Peer:
    python = environment("annbatch", "3.12", ANNBATCH_RELEASE)
    base = trial("peer_annbatch", python, store=WORK / "annbatch-plain.zarr")
    return converted(base, data.plain(), ANNBATCH_SETTINGS)


def cellstream(source: Path) -> Peer:
    python = environment("cellstream", "3.11", "cellstream==0.11.0")
    choices = [{"callers": callers, "ascending": ascending} for callers in (1, 2) for ascending in (False, True)]
    return converted(trial("peer_cellstream", python, store=WORK / f"cellstream-{source.name}.csad"), source, choices)


def scdataset(source: Path) -> Peer:
    base = trial("peer_scdataset", path=source)
    choices = [{"workers": workers, "slices": True} for workers in (0, 2)]
    choices += [{"workers": workers, "slices": False} for workers in (2, 0, 3)]
    settings = best(f"scdataset-{source.name}", base, choices)
    return partial(base, **settings), {"settings": settings}


def tuned_peers() -> dict[str, Peer]:
    peers = {
        CELLSTREAM: cellstream(data.plain()),
        ANNBATCH: annbatch(),
        SCDATASET_PLAIN: scdataset(data.plain()),
        SCDATASET_GZIP: scdataset(data.gzip()),
        INFLATE: (trial("inflate", path=data.gzip()), {}),
    }
    return peers | ({CELLSTREAM_REAL: cellstream(data.real())} if data.REAL_COUNTS.exists() else {})


def ours(case: str, transport: str) -> str:
    return f"cellfeed, {case}, {TITLES[transport]}"


def with_tls() -> dict[str, Any]:
    certificates(WORK)
    return {"server": {"tls_cert": WORK / "server.pem", "tls_key": WORK / "server.key"}, "authority": WORK / "ca.pem"}


def run() -> Figures:
    peers, plain, gzip = tuned_peers(), data.plain(), data.gzip()
    on_disk = {"memory": data.packed_bytes() // 4, "cache_dir": WORK / "cache"}
    call("ours", path=plain, server=on_disk)  # Fills the disk cache, and compiles what kernels it must.

    def both(case: str, **settings: Any) -> Figures:
        return {ours(case, transport): trial("ours", transport=transport, **settings) for transport in TITLES}

    def peer(*names: str) -> Figures:
        return {name: peers[name][0] for name in names}

    # Each peer runs next to the cases that it is compared with, since a shared host's speed drifts.
    warm = {"order": ("Shuffle", 1), "epochs_before": 1, "epochs": 4}
    trials = {ours(TLS, SOCKET): trial("ours", path=plain, **with_tls(), **warm)}
    trials |= both(WARM, path=plain, **warm) | peer(CELLSTREAM)
    if CELLSTREAM_REAL in peers:
        trials |= both(REAL, path=data.real(), server=data.COPIES, **warm) | peer(CELLSTREAM_REAL)
    trials |= both(DISK, path=plain, server=on_disk, epochs_before=1, epochs=2) | peer(ANNBATCH)
    for case, path, others in ((PLAIN, plain, [SCDATASET_PLAIN]), (GZIP, gzip, [INFLATE, SCDATASET_GZIP])):
        trials[ours(DEFAULT_WINDOW[case], ONE_HOST)] = trial("ours", path=path, order=("Shuffle",), transport=ONE_HOST)
        trials |= both(case, path=path) | peer(*others)
    cases = alternate(trials)
    for name, (_, notes) in peers.items():
        cases[name] |= notes
    per_cell = cases[ours(PLAIN, SOCKET)]["wire_bytes_per_cell"]
    return {
        "cases": cases,
        "wire_bytes_per_non_zero": round(per_cell * data.CELLS / data.entries(), 3),
        "real_counts": once("real", dict) if CELLSTREAM_REAL in peers else None,
    }


def compared(cases: Figures, case: str, other: str, figure: str = "cells_per_second") -> list[str]:
    """cellfeed's ratio for each transport, or nothing where that was not run."""
    names = (ours(case, transport) for transport in TITLES)
    return [times(ratio(cases, name, other, figure)) if name in cases else "" for name in names]


def _loader_row(name: str, case: Figures) -> list[str]:
    first_epoch = "first epoch" in name or name in (SCDATASET_PLAIN, SCDATASET_GZIP)
    return [
        name,
        spread(case),
        rate(case["with_start_up"]) if first_epoch else "",
        *(["", ""] if name == INFLATE else [f"{case['first_batch_seconds']:.2f}", f"{case['pss_mb']:,.0f}"]),
        str(case.get("conversion_seconds", "")),
        ", ".join(f"{key}={value}" for key, value in case.get("settings", {}).items()),
    ]


def _real_counts_note(real: Figures | None) -> str:
    if real is None:
        return f"The real counts were skipped: `../shared/data/{data.REAL_COUNTS.name}` was absent."
    return (
        f"The real counts are drawn from {real['cells']:,} cells with {real['genes']:,} genes and "
        f"{real['non_zeros_a_cell']:,} non-zeros a cell."
    )


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    rows = [[case, other, *compared(cases, case, other)] for case, other in PAIRS if other in cases]
    for title, figure in (("with start-up", "with_start_up"), ("time to the first batch", "first_batch_seconds")):
        rows += [
            [f"{case}: {title}", other, *compared(cases, case, other, figure)]
            for case, other in PAIRS
            if other in (SCDATASET_PLAIN, SCDATASET_GZIP)
        ]
    columns = ["Loader", "Cells/s", "With start-up", "First batch, s", "Memory, MB", "Conversion, s", "Settings"]
    added = [cases[ours(WARM, transport)]["client_added_mb"] for transport in TITLES]
    return [
        grid(["cellfeed", "Against", "Over the socket", "On one host"], rows),
        "Each is a ratio of rates, where more is better, except for the times to the first batch. TLS runs at "
        f"{times(ratio(cases, ours(TLS, SOCKET), ours(WARM, SOCKET)))} the plain socket.",
        grid(columns, [_loader_row(name, case) for name, case in cases.items()]),
        f"{median_of(cases)} {_real_counts_note(figures['real_counts'])}",
        f"The atlas's counts take {figures['wire_bytes_per_non_zero']:.2f} bytes a non-zero on the wire and in the "
        f"cache. Over five epochs, the client adds {added[0]:.0f} MB to a process that has imported torch, or "
        f"{added[1]:.0f} MB on one host.",
    ]


def headline(figures: Figures) -> list[str]:
    """The README's figures."""
    cases = figures["cases"]
    ratios = [
        [title, other.split(",")[0], *compared(cases, case, other)]
        for title, case, other in HEADLINES
        if other in cases
    ]
    first = [cases[name]["first_batch_seconds"] for name in (ours(PLAIN, ONE_HOST), SCDATASET_PLAIN)]
    return [
        grid(["cellfeed's rate", "Against", "Over the socket", "On one host"], ratios),
        f"The first batch comes {first[0]:.1f} s after the server is started; scDataset's takes {first[1]:.1f} s.",
    ]
