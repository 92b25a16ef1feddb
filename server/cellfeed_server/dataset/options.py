"""Options that do nothing. Whoever set one expects other data than they would get."""

from collections.abc import Collection, Iterator

from cellfeed_proto.errors import nearest
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_server.catalog.opening import Member
from cellfeed_server.config.options import PARQUET_OPTIONS
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset.obs import BUILT_IN, NAME

# They only say how to reach data, so nothing else is served for want of them.
_OF_ACCESS = ("tiledb_config", "s3_endpoint", "s3_region", "s3_anonymous", "requester_pays")
_WHAT_IT_NEEDS = {
    **dict.fromkeys(("gene_key", "feature_types", "modality"), "a matrix"),
    "genome": "a var column 'genome', or genes named like mm10_Xkr4",
    **dict.fromkeys(PARQUET_OPTIONS, "a Parquet source"),
    "measurement": "a SOMA store",
    "attribute": "a TileDB array or a cellarr collection",
    **dict.fromkeys(("timestamp", "tiledb_config"), "a SOMA or TileDB store"),
    **dict.fromkeys(("s3_endpoint", "s3_region"), "a source on S3"),
    **dict.fromkeys(("s3_anonymous", "requester_pays"), "a source in a bucket"),
}


def unused_source_options(members: list[Member]) -> Iterator[Finding]:
    """An option that several sources share is of use if it applies to one of them."""
    for (option, _), users in _users(members).items():
        if all(option in member.unused_options for member in users):
            ids = tuple(member.id for member in users) if len(users) < len(members) else ()
            cause = f"the option {option} does nothing without {_WHAT_IT_NEEDS[option]}"
            if option in _OF_ACCESS:
                yield Finding("read_as", cause, "leave it out", None, ids)
            else:
                yield Finding("unused_option", cause, "leave it out", CELLS, ids)
    yield from _unused_column_options(members)


def _users(members: list[Member]) -> dict[tuple[str, str], list[Member]]:
    """By option and setting."""
    users: dict[tuple[str, str], list[Member]] = {}
    for member in members:
        for option in sorted(member.spec.model_fields_set & _WHAT_IT_NEEDS.keys()):
            users.setdefault((option, repr(getattr(member.spec, option))), []).append(member)
    return users


def _unused_column_options(members: list[Member]) -> Iterator[Finding]:
    numeric: dict[str, list[Member]] = {}
    for member in members:
        for name in member.spec.numeric:
            numeric.setdefault(name, []).append(member)
    for name, users in numeric.items():
        if not any(name in member.source.obs.columns for member in users):
            cause = f"the option numeric {name!r} does nothing, as no source has that column"
            stored = dict.fromkeys(column for member in users for column in member.source.obs.columns)
            yield Finding("unused_option", cause, nearest(name, stored), CELLS)
    made = {name for member in members for name in (*member.spec.rename.values(), *member.spec.constants)}
    for name in sorted(made.intersection(BUILT_IN)):
        cause = f"rename and constants cannot set {name!r}, which is cellfeed's own column"
        yield Finding("unused_option", cause, "choose another name", CELLS)


def unused_dataset_options(config: DatasetConfig) -> Iterator[Finding]:
    if config.obs_key is not None and not any(table.on == NAME for table in config.obs_file):
        cause = "the option obs_key does nothing without an obs_file that is joined on cell names"
        yield Finding("unused_option", cause, "give such a table, or leave it out", CELLS)


def unknown_relabels(config: DatasetConfig, columns: Collection[str]) -> Iterator[Finding]:
    """`columns` are the dataset's, with those of its joined tables."""
    for name in config.relabel:
        if name not in columns:
            cause = f"relabel finds no column {name!r} in the sources or the joined tables"
            yield Finding("unused_option", cause, nearest(name, columns), CELLS)
