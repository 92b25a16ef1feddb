"""TLS over a link with delay, between network namespaces. It needs root, and Debian's vde-switch and vde-wirefilter."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import data
from benchmarks.harness import ROOT, Figures, alternate, finish
from benchmarks.markdown import cases_in, grid, median_of, spread
from tests import namespaces
from tests.network import certificates
from tests.support import Server


def with_delay(milliseconds: int) -> Figures:
    with namespaces.Network("server", "trainer", delay=milliseconds) as network, tempfile.TemporaryDirectory() as name:
        host, folder = network.addresses["server"], Path(name)
        certificates(folder, host)
        options = {"listen": f"{host}:0", "tls_cert": folder / "server.pem", "tls_key": folder / "server.key"}
        with Server(
            data.plain() / "plate0.h5ad", env={"CELLFEED_TOKENS": "t"}, prefix=network.on("server"), **options
        ) as server:
            settings = json.dumps({"address": server.address, "authority": str(folder / "ca.pem")})
            command = [sys.executable, "-m", "benchmarks.trials.remote", settings]
            return finish(network.start("trainer", *command, stdout=subprocess.PIPE, text=True, cwd=ROOT))


def run() -> Figures:
    if not namespaces.available("vde_switch", "wirefilter"):
        return {"skipped": __doc__}
    return alternate({f"{delay} ms each way": partial(with_delay, delay) for delay in (1, 20)}, 3)


def table(figures: Figures) -> list[str]:
    cases = cases_in(figures)
    rows = [
        [name, spread(case), f"{case['share_of_time_waiting_at_100_ms_a_step']:.1%}"] for name, case in cases.items()
    ]
    return [grid(["Delay", "Cells/s, flat out", "Time spent waiting, at 100 ms a step"], rows), median_of(cases)]
