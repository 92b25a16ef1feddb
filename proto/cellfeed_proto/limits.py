"""The stated limits. docs/operating.md lists them."""

from cellfeed_proto.errors import DataError, Exhausted

MESSAGE_BYTES = 256 << 20
FILTER_CHARS = 100_000
FILTER_DEPTH = 32
FILTER_TERMS = 1_000
GENES = 5_000_000
ROWS = 30_000_000
NAMES = 2_000_000
READ_BYTES = 4 << 30
FIELDS = 1_000
NEIGHBORS = 1_024
BATCH_SIZE = 1 << 22
BATCH_BYTES = 16 << 30  # Of one of its arrays.
TOKENS = 1 << 24  # For a cell.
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
SHARES = 32  # In a filter.
WILDCARD_PATTERNS = 64  # In all of those.
PATTERN_CHARS = 200

# Of a source.
LIBRARY_SECONDS = 10  # Of CPU in one call of a format's library, and one more for each GiB of the file.
LIBRARY_BYTES = 1 << 30  # Of memory for it, and `EXPANSION` more for each byte of the file.
SOURCE_CELLS = 500_000_000
SOURCE_FEATURES = 8_000_000  # The human genome has 6 million bins of 500 bases.
REPEATED_GROUPS = 200  # In HDF5, where several links may lead to one.
ABSENT_FILES = 200_000  # Of a Zarr array.
EXPANSION = 100  # Cells, Parquet's entries, or bytes of a gzipped table, for each byte of a file.
ALWAYS_REASONABLE = 1 << 24


def within(what: str, value: int, limit: int, remedy: str = "ask for less") -> None:
    if value > limit:
        raise Exhausted(f"{what} is {value:,}, past the limit of {limit:,}; {remedy}")


def of_a_source(n_cells: int, n_features: int) -> None:
    for what, count, limit in (("cells", n_cells, SOURCE_CELLS), ("features", n_features, SOURCE_FEATURES)):
        if count > limit:
            raise DataError(
                f"it has {count:,} {what}, past the limit of {limit:,} for one source; "
                f"if it is not damaged, write it again with fewer {what} in each file"
            )


def most_entries_a_cell(n_features: int) -> int:
    """A cell may list a gene more than once, and its values are then summed."""
    return max(2 * n_features, 1 << 20)


def within_reason(what: str, count: int, file_bytes: int, a_byte: int = EXPANSION) -> None:
    """Refuses a file that holds, or says that it holds, far more than any real one of its size."""
    if count > (most := most_in(file_bytes, a_byte)):
        raise DataError(
            f"it has more {what} than the limit of {most:,} for a file of {file_bytes:,} bytes; "
            "if it is not damaged, write it again without compression"
        )


def most_in(file_bytes: int, a_byte: int = EXPANSION) -> int:
    return max(a_byte * file_bytes, ALWAYS_REASONABLE)
