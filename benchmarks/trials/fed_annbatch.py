"""The loop, fed by annbatch from its own shuffled store."""

from benchmarks.trials import main
from benchmarks.trials.loop import as_tensor, kept_share
from benchmarks.trials.peer_annbatch import loader_of


def run(store: str, batch_size: int, dense: bool, chunk: int, window: int) -> dict[str, float]:
    loader = loader_of(store, batch_size, chunk, window)
    return kept_share(lambda: (as_tensor(batch["X"], dense) for batch in loader))


if __name__ == "__main__":
    main(run)
