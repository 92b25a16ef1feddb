"""What a dataset's options matched, and those that do nothing. Whoever set one expects other data than they get."""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from cellfeed_proto.errors import nearest, some
from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_server.catalog.features import TYPE_COLUMNS
from cellfeed_server.catalog.names import Match, NameTable, about_gene_map, match_of
from cellfeed_server.config.options import PARQUET_OPTIONS, in_bucket, is_s3
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.config.sheets import doubt_about, stray_text
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.obs import BUILT_IN, NAME
from cellfeed_server.work import Work, in_order, slabs

# They only say how to reach data, so nothing else is served for want of them.
_OF_ACCESS = ("tiledb_config", "s3_endpoint", "s3_region", "s3_anonymous", "requester_pays")
_WHAT_IT_NEEDS = {
    **dict.fromkeys(("gene_key", "feature_types", "modality"), "a matrix"),
    "genome": "a var column 'genome', or genes named like mm10_Xkr4",
    **dict.fromkeys(PARQUET_OPTIONS, "a Parquet source"),
    "gene_table": "a Parquet or Matrix Market source",
    "cell_table": "a Matrix Market source",
    "measurement": "a SOMA store",
    "attribute": "a TileDB array or a cellarr collection",
    **dict.fromkeys(("timestamp", "tiledb_config"), "a SOMA or TileDB store"),
    **dict.fromkeys(("s3_endpoint", "s3_region"), "a source on S3"),
    **dict.fromkeys(("s3_anonymous", "requester_pays"), "a source in a bucket"),
}


def unused_options(config: DatasetConfig, members: list[Member], columns: list[str]) -> Iterator[Finding]:
    """An option that several sources share is of use if it applies to one. `columns` has the joined tables' too."""
    yield from _unused_source_options(members)
    yield from _unused_column_options(members)
    yield from _stray_constants(members)
    if config.obs_key is not None and not any(table.on == NAME for table in config.obs_file):
        cause = "the option obs_key does nothing without an obs_file that is joined on cell names"
        yield Finding("unused_option", cause, "give such a table, or leave it out", CELLS)
    for table, users in _users_of_gene_maps(members).items():
        yield from about_gene_map(table, _stored_genes(users))
    for name in config.relabel:
        if name not in columns:
            cause = f"relabel finds no column {name!r} in the sources or the joined tables"
            yield Finding("unused_option", cause, nearest(name, columns), CELLS)


def _unused_source_options(members: list[Member]) -> Iterator[Finding]:
    users_of: dict[tuple[str, str], list[Member]] = {}  # By option and setting.
    for member in members:
        for option in sorted(member.spec.model_fields_set & _WHAT_IT_NEEDS.keys()):
            users_of.setdefault((option, repr(getattr(member.spec, option))), []).append(member)
    for (option, _), users in users_of.items():
        if all(option in meaningless_options(member) for member in users):
            ids = tuple(member.id for member in users) if len(users) < len(members) else ()
            cause = f"the option {option} does nothing without {_WHAT_IT_NEEDS[option]}"
            if option in _OF_ACCESS:
                yield Finding("read_as", cause, "leave it out", None, ids)
            else:
                yield Finding("unused_option", cause, "leave it out", CELLS, ids)


def meaningless_options(member: Member) -> set[str]:
    """The options that its spec sets, and that mean nothing for a source of its kind."""
    spec = member.spec
    kind = member.facts.format
    has_types = any(column in view.var_columns for view in member.layers.values() for column in TYPE_COLUMNS)
    applies = {
        **dict.fromkeys(("gene_key", "feature_types", "modality"), bool(member.layers)),
        # Before features had types, 10x files kept a matrix for each genome.
        "genome": (kind == "10x" and not has_types) or member.facts.names_genome,
        **dict.fromkeys(PARQUET_OPTIONS, kind == "parquet"),
        "gene_table": kind in ("parquet", "mtx"),
        "cell_table": kind == "mtx",
        "measurement": kind == "soma",
        "attribute": kind in ("tiledb", "cellarr"),
        **dict.fromkeys(("timestamp", "tiledb_config"), kind in ("soma", "tiledb", "cellarr")),
        **dict.fromkeys(("s3_endpoint", "s3_region"), is_s3(spec.path)),
        **dict.fromkeys(("s3_anonymous", "requester_pays"), in_bucket(spec.path)),
    }
    return {name for name in spec.model_dump(include=set(applies), exclude_defaults=True) if not applies[name]}


def _unused_column_options(members: list[Member]) -> Iterator[Finding]:
    for name, users in _users_of(members, "numeric").items():
        if not any(name in member.columns for member in users):
            cause = f"the option numeric {name!r} does nothing, as no source has that column"
            served = dict.fromkeys(column for member in users for column in member.columns)
            yield Finding("unused_option", cause, nearest(name, served), CELLS)
    for old, users in _users_of(members, "rename").items():
        if not any(old in member.facts.columns for member in users):
            stored = dict.fromkeys(column for member in users for column in member.facts.columns)
            yield Finding("unused_option", f"rename finds no stored column {old!r}", nearest(old, stored), CELLS)
    made = {name for member in members for name in (*member.spec.rename.values(), *member.spec.constants)}
    for name in BUILT_IN:
        if name in made:
            cause = f"rename and constants cannot set {name!r}, which is cellfeed's own column"
            yield Finding("unused_option", cause, "choose another name", CELLS)
        if any(name in member.columns for member in members):
            cause = f"the stored column {name!r} is hidden by cellfeed's own"
            yield Finding("read_as", cause, "to serve it, use the option rename", Subject("column", name))


def _stray_constants(members: list[Member]) -> Iterator[Finding]:
    """One remark in a manifest's column of amounts makes labels of them all."""
    for name, users in _users_of(members, "constants").items():
        texts = [value for member in users if isinstance(value := member.spec.constants[name], str)]
        doubt = stray_text(pa.array(texts, pa.large_string()))
        if doubt is not None and doubt.is_measure and not any(name in member.relabel for member in users):
            yield doubt_about(name, doubt)


def unused_relabels(dataset: Dataset, columns: Iterable[str], work: Work) -> Iterator[Finding]:
    """It reads each of the columns that is relabelled, as far as the first source in which the table matches."""
    for name in columns:
        table = dataset.members[0].relabel.get(name)
        if table is None or name not in dataset.obs.names or not dataset.parts.is_whole:
            continue
        labels = _old_labels(dataset, name, work, until_matched=True)
        if table.targets.keys().isdisjoint(labels):
            cause = (
                f"relabel {table.name} matches no label of {name!r}: its old labels are like "
                f"{some(list(table.targets)[:2])} and the column's like {some(labels[:2]) or 'none'}"
            )
            remedy = "spell them alike under the heading old, or leave the option out"
            yield Finding("unused_option", cause, remedy, Subject("column", name))


def matches(dataset: Dataset) -> Iterator[Match]:
    members = dataset.members
    for table, users in _users_of_gene_maps(members).items():
        option = f"gene_map {table.name}"
        yield from table.matches(option, "genes", _stored_genes(users))
        yield match_of(option, "sources", len(users), [member.id for member in users if not _is_mapped(member)])
    for old, users in _users_of(members, "rename").items():
        without = [member.id for member in users if old not in member.facts.columns]
        yield match_of(f"rename {old}", "sources", len(users), without)
    for name in _users_of(members, "constants"):
        without = [member.id for member in members if name not in member.spec.constants]
        yield match_of(f"constants {name}", "sources", len(members), without)
    for name, table in members[0].relabel.items():
        labels = pa.array(_old_labels(dataset, name, Work(), until_matched=False), pa.large_string())
        yield from table.matches(f"relabel {name} {table.name}", "labels", labels)
    for annotations in dataset.parts.tables:
        yield from annotations.matches


def _users_of(members: list[Member], option: str) -> dict[str, list[Member]]:
    """By each column that the option names."""
    users: dict[str, list[Member]] = {}
    for member in members:
        for column in getattr(member.spec, option):
            users.setdefault(column, []).append(member)
    return users


def _users_of_gene_maps(members: list[Member]) -> dict[NameTable, list[Member]]:
    users: dict[NameTable, list[Member]] = {}
    for member in members:
        if member.gene_map is not None:
            users.setdefault(member.gene_map, []).append(member)
    return users


def _stored_genes(members: list[Member]) -> pa.Array:
    """The distinct names in their layers, before any gene map."""
    views = (view for member in members for name, view in member.record.matrices.items() if name.kind == "layer")
    lists = {view.genes.digest: view.genes.names for view in views}
    return pa.chunked_array(lists.values(), pa.large_string()).unique()


def _is_mapped(member: Member) -> bool:
    return any(view.genes.digest != member.record.matrices[name].genes.digest for name, view in member.matrices.items())


def _old_labels(dataset: Dataset, name: str, work: Work, until_matched: bool) -> list[str]:
    """The labels that a column has before it is relabelled, as its table would spell them."""
    table = dataset.members[0].relabel[name]

    def labels_in(array: pa.Array) -> set[str]:
        coded = array.dictionary_encode()
        return set(filter(None, table.spelled(coded.dictionary.take(coded.indices.unique())).to_pylist()))

    def of_member(member: Member) -> set[str]:
        with member.reading():
            parts = (member.before_relabelling(name, slab.start, slab.stop).array for slab in slabs(member.n_cells))
            return {label for part in parts for label in labels_in(part)}

    def find() -> list[str]:
        found: set[str] = set()
        holders = (member for member in dataset.members if name in member.columns)
        for labels in in_order((bool(member.host), partial(of_member, member)) for member in holders):
            work.check()
            found |= labels
            if until_matched and not table.targets.keys().isdisjoint(labels):
                break
        return sorted(found)

    if name in dataset.obs.annotations:
        return sorted(labels_in(dataset.obs.annotations[name].before_relabelling[name]))
    what = f"old labels {name} {until_matched}"
    return dataset.results.fact(what, find, work, dataset.learnt(what))
