"""The loop, fed by cellfeed from warm RAM."""

import cellfeed
from benchmarks.trials import main
from benchmarks.trials.loop import kept_share
from benchmarks.trials.transport import check_transport, connection


def run(path: str, batch_size: int, genes: list[str] | None, transport: str) -> dict[str, float]:
    with cellfeed.local(path) as server:
        cells = cellfeed.RemoteDataset(
            connection(server.address, transport),
            batch_size=batch_size,
            obs=["cell_type"],
            genes=genes,
            layout="csr" if genes is None else "dense",
        )
        for _ in cells:
            pass
        figures = kept_share(lambda: cells)
        check_transport(cells, transport)
        return figures


if __name__ == "__main__":
    main(run)
