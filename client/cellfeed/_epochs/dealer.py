"""A dataset's rule for dealing an epoch's cells to ranks."""

from dataclasses import dataclass

from cellfeed_proto.deal import Deal
from cellfeed_proto.errors import Error


@dataclass(frozen=True)
class Dealer:
    name: str  # The dataset's.
    length: int  # The cells in an epoch.
    batch_size: int
    unit: int  # The cells in a set, which is never split.
    drop_last: bool
    repeat: bool
    allow_empty: bool

    def deal(self, start: int, world_size: int) -> Deal:
        """The rest of an epoch, from position `start`."""
        return Deal(self.length, start, self.batch_size, world_size, self.unit, self.drop_last, self.repeat)

    def validate(self, deal: Deal) -> None:
        """Refuses a deal with an empty batch, or a whole epoch with no batch."""
        left = (deal.length - deal.start) // deal.unit
        if deal.has_empty_batch and not self.allow_empty:
            raise Error(
                f"dataset {self.name!r}: {left:,} {'sets' if deal.unit > 1 else 'cells'} cannot give each of "
                f"{deal.world} ranks the same number of batches unless some are empty; "
                "use fewer ranks or a larger batch_size, or pass drop_last=True or allow_empty=True"
            )
        self.require_a_batch(deal)

    def require_a_batch(self, deal: Deal) -> None:
        if not deal.steps and not deal.start:
            ranks = f" for each of {deal.world} ranks" if deal.world > 1 else ""
            raise Error(
                f"dataset {self.name!r}: drop_last leaves no batch, since its {deal.length:,} cells do not fill one of "
                f"{deal.batch:,}{ranks}; lower batch_size, or pass drop_last=False"
            )
