"""Gzip H5AD files by URL, from a web server that delays every request, beside scDataset through fsspec."""

from pathlib import Path

import anndata
import h5py

from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, best, into_page_cache, once, ratio, trial
from benchmarks.markdown import grid, median_of, spread, times
from tests.web import WebServer

DELAY_SECONDS = 0.03
CHUNKS = 100_000
PEER_WINDOW, PEER_WORKERS = 2_048, (4, 8)
FSSPEC = [{"cache": "none"}, {"cache": "blockcache", "block": 1 << 18}]


def many_chunks() -> Path:
    """The first plate, with each of its matrix's two long arrays cut into 100,000 chunks."""
    path = WORK / "many-chunks.h5ad"

    def write() -> None:
        cells = anndata.read_h5ad(data.plain() / "plate0.h5ad")
        cells.write_h5ad(path)
        with h5py.File(path, "r+") as file:
            for name in ("data", "indices"):
                del file["X"][name]
                values = getattr(cells.X, name)
                file["X"].create_dataset(name, data=values, chunks=(len(values) // CHUNKS,), compression="gzip")

    once("many-chunks", write)
    return path


def run() -> Figures:
    files, chunked = sorted(data.gzip().iterdir()), many_chunks()
    into_page_cache(data.gzip(), chunked)
    with WebServer(WORK) as near, WebServer(WORK, DELAY_SECONDS) as far:

        def urls(web: WebServer, paths: list[Path]) -> list[str]:
            return [f"{web.url}/{path.relative_to(WORK)}" for path in paths]

        peer = trial("peer_scdataset_url", urls=urls(far, files), window=PEER_WINDOW)
        settings = best("scdataset-url", peer, [{"workers": n, **cache} for n in PEER_WORKERS for cache in FSSPEC])
        cases = alternate(
            {
                "local": trial("ours", path=data.gzip()),
                "no delay": trial("ours_url", urls=urls(near, files)),
                "delayed": trial("ours_url", urls=urls(far, files)),
                "scDataset": trial("peer_scdataset_url", **peer.keywords, **settings),
                "many chunks": trial("ours_url", urls=urls(far, [chunked]), most=1),
            }
        )
    cases["scDataset"]["settings"] = settings
    return {
        "cases": cases,
        "of_no_delay": ratio(cases, "delayed", "no delay"),
        "over_scdataset": ratio(cases, "delayed", "scDataset"),
    }


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    peer = cases["scDataset"]["settings"]
    names = {
        "local": "cellfeed, local files",
        "no delay": "cellfeed, by URL with no delay",
        "delayed": "cellfeed, 30 ms a request",
        "scDataset": f"scDataset, 30 ms a request ({peer['workers']} workers, fsspec's cache `{peer['cache']}`)",
    }
    rows = [[name, spread(cases[key]), f"{cases[key]['first_batch_seconds']:.1f}"] for key, name in names.items()]
    return [
        grid(["First shuffled epoch", "Cells/s", "First batch, s"], rows),
        f"With the delay it keeps {figures['of_no_delay']:.0%} of its rate, which is "
        f"{times(figures['over_scdataset'])} scDataset's. A file with {CHUNKS:,} chunks in each of two arrays "
        f"gives its first batch {cases['many chunks']['first_batch_seconds']:.1f} s after the server is started. "
        f"{median_of(cases)}",
    ]
