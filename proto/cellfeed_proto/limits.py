"""The stated limits. docs/operating.md lists them."""

from cellfeed_proto.errors import Exhausted

MESSAGE_BYTES = 256 << 20
FILTER_CHARS = 100_000
FILTER_DEPTH = 32
FILTER_TERMS = 1_000
GENES = 5_000_000
ROWS = 30_000_000
NAMES = 2_000_000
READ_BYTES = 4 << 30
FIELDS = 1_000
BATCH_SIZE = 1 << 22
WINDOW = 1 << 24
EPOCH_LENGTH = 1 << 40
EPOCHS = 1 << 40
POSITION = 1 << 62
RUNS = 16
WORLD_SIZE = 1 << 20
MEETING_PASSES = 16  # The latest of a dataset, which a rank tells the server of.
MEETING_STREAMS = 256
REPLICAS = 256
STREAMS = 1_024
NAME_CHARS = 1_000


def within(what: str, value: int, limit: int, remedy: str = "ask for less") -> None:
    if value > limit:
        raise Exhausted(f"{what} is {value:,}, past the limit of {limit:,}; {remedy}")
