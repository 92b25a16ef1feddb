"""Passes that would not go on where training stands."""

from collections.abc import Iterator

from cellfeed._epochs.callers import Fit
from cellfeed_proto.findings import Finding


def after_a_peek(epoch: int) -> Finding:
    return Finding(
        "lost_epoch",
        f"the pass that resumed epoch {epoch} was left after a peek, and this one would drop the rest of that epoch",
        f"peek with batch_at, or call set_epoch({epoch}) to go back to the loaded state, or set_epoch({epoch + 1}) to "
        "go on",
    )


def after_a_few_batches(epoch: int) -> Finding:
    return Finding(
        "lost_epoch",
        f"the pass that resumed epoch {epoch} was left after a few batches, and this one goes much further, so the "
        "rest of that epoch was dropped",
        f"peek with batch_at, or load the state again after peeking, or call set_epoch({epoch + 1}) before this pass",
    )


def under_lightning(fit: Fit, loaded: bool, repeat: bool) -> Iterator[Finding]:
    """For the first pass of a run. `loaded` is whether it goes on from a state."""
    if repeat and fit.resumed and not loaded:
        yield Finding(
            "lost_epoch",
            "Lightning resumed, but the checkpoint does not say where this endless stream stood",
            "train with RemoteDataModule, which saves that; for this checkpoint, choose an unused epoch with set_epoch",
        )
    elif fit.batches_done and not loaded:
        done = fit.batches_done
        yield Finding(
            "lost_epoch",
            f"Lightning resumed after {done:,} batches of epoch {fit.epoch}, but the dataset would start that epoch "
            "again, since a DataLoader or other wrapper kept its position out of the checkpoint",
            "train with RemoteDataModule or the bare RemoteDataset; for this checkpoint, on as many ranks as before, "
            f"first call set_epoch({fit.epoch}) and load_state_dict(dataset.state_dict(steps_done={done}))",
        )
    elif fit.miscounts and not repeat:
        yield Finding(
            "lost_epoch",
            f"with max_steps, Lightning would end epoch {fit.epoch} after one batch, since it resumed between epochs",
            "give the Trainer max_epochs in place of max_steps, or train with RemoteDataModule",
        )
    elif repeat and fit.resumed and fit.reads_ahead:
        yield Finding(
            "lost_epoch",
            "with repeat=True, Lightning reads a batch ahead, so the resumed run would skip that batch",
            "train with RemoteDataModule, or give the Trainer a whole number as limit_train_batches",
        )
