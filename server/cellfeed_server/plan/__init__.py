"""Plans: which rows stand at which positions of an epoch.

A plan does no I/O and holds no cursor. Any stretch of any epoch is computed directly, from the selected rows, the
order and the seed. Saved states rely on these sequences, which tests pin.
"""

from cellfeed_proto.native import Array


class Plan:
    length: int  # Positions in an epoch.
    window: int | None = None  # Aligned stretches of this many positions are cheapest to read together.

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        """int64 [1, stop - start], or [2, stop - start] with each cell's control in the second row."""
        raise NotImplementedError
