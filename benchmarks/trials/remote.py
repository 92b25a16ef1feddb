"""One trainer on a slow link: flat out, and then with 100 ms of work for each batch."""

import time
from itertools import islice

import cellfeed
from benchmarks.trials import main, timed


def run(address: str, authority: str) -> dict[str, float]:
    connection = cellfeed.Connection(address, token="t", tls=authority, shared_memory=False)
    cells = cellfeed.RemoteDataset(connection, batch_size=512, repeat=True, layout="scipy")
    batches = iter(cells)
    list(islice(batches, 10))
    flat_out = timed(len(batch["index"]) for batch in islice(batches, 100))["cells_per_second"]
    started, before = time.perf_counter(), cells.stats()["wait_seconds"]
    for _ in islice(batches, 40):
        time.sleep(0.1)
    waited = (cells.stats()["wait_seconds"] - before) / (time.perf_counter() - started)
    return {"cells_per_second": flat_out, "share_of_time_waiting_at_100_ms_a_step": waited}


if __name__ == "__main__":
    main(run)
