"""`inspect --write-config`: a cellfeed.toml with the options that were given, and commented guesses at the rest."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from cellfeed_proto.errors import Error, some
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.checks import columns, gene_keys, values
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.config.settings import FORMAT, Config, DatasetConfig
from cellfeed_server.config.urls import UrlSecrets
from cellfeed_server.config.writing import comment, portable, setting, toml_key
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member

_MOST_GENE_TABLES = 500
_MOST_LISTED = 100  # More sources than this go in a manifest.
_POOR_OVERLAP = 0.5
_SOURCE_LISTS = ("paths", "manifest", "sources")


class Guess(NamedTuple):
    value: str
    why: str


class SourceDraft(NamedTuple):
    guesses: dict[str, Guess]  # By option.
    doubts: list[str]

    @property
    def options(self) -> dict[str, str]:
        return {option: guess.value for option, guess in self.guesses.items()}


def refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        raise Error(f"{path}: it exists, and --write-config replaces nothing; remove it, or give another name")


def write_config(path: str, config: Config, described: list[tuple[Dataset, pb.DescribeResponse]]) -> list[str]:
    """Returns the files written: the config, and a manifest for each dataset that needs a long list of sources."""
    folder, manifests = os.path.dirname(os.path.abspath(path)), dict[str, str]()
    lines = [
        comment("Drafted by `cellfeed inspect`. Each setting with a comment is a guess: check it before you serve."),
        setting("version", FORMAT),
    ]
    if server := portable(config.server.model_dump(exclude_unset=True), folder):
        lines += ["", "[server]", *map(setting, server, server.values())]
    for number, (dataset, description) in enumerate(described, 1):
        table, given = f"datasets.{toml_key(dataset.name)}", config.datasets[dataset.name]
        drafts, options = _draft_sources(dataset), portable(given.model_dump(exclude_unset=True), folder)
        renames = list(_renames(dataset, description, options.pop("rename", {})))
        lines += ["", f"[{table}]", *map(comment, _omissions(dataset))]
        if _one_setting_suits_all(dataset, given, drafts):
            lines += [*_settings(options, drafts[dataset.members[0]].guesses), *_doubts(drafts), *renames]
            continue
        lines += _settings({key: value for key, value in options.items() if key not in _SOURCE_LISTS}, {})
        entries = {member: portable(_own_options(member, given), folder) for member in dataset.members}
        if len(entries) > _MOST_LISTED:
            manifest = f"{os.path.splitext(path)[0]}.sources{number if len(described) > 1 else ''}.json"
            rows = (json.dumps(entry | drafts[member].options) for member, entry in entries.items())
            manifests[manifest] = "[\n" + ",\n".join(rows) + "\n]\n"
            lines += [*_settings(portable({"manifest": manifest}, folder), {}), *_tally(drafts), *_doubts(drafts)]
            lines += renames
            continue
        lines += renames
        for member, entry in entries.items():
            lines += ["", f"[[{table}.sources]]", *_settings(entry, drafts[member].guesses)]
            lines += map(comment, drafts[member].doubts)
    files = {path: "\n".join(lines) + "\n", **manifests}
    _create(files)
    return list(files)


def _create(files: dict[str, str]) -> None:
    for path in files:
        refuse_existing(path)
    for path, text in files.items():
        try:
            data = text.encode()
            with open(path, "xb") as file:
                file.write(data)
        except UnicodeEncodeError:
            raise Error(f"{path}: TOML cannot hold a path that is not UTF-8; rename that file or folder") from None
        except OSError as error:
            raise Error(f"{path}: it cannot be written ({error.strerror}); give --write-config another path") from None


def _draft_sources(dataset: Dataset) -> dict[Member, SourceDraft]:
    drafts, views = {member: SourceDraft({}, []) for member in dataset.members}, []
    for member, draft in drafts.items():
        layer = values.better_layer(member) if member.spec.layer is None else None
        if layer is not None:
            draft.guesses["layer"] = Guess(layer, "Its sampled values are counts, and X has none.")
        if (view := member.views.get(layer or "X")) is not None:
            if view.sample.counts is False:
                draft.doubts.append("Its X does not hold counts.")
            if member.gene_map is None:  # A gene map is written for the key in use.
                views.append((member, view))
    tables = gene_keys.gene_tables(views, _MOST_GENE_TABLES)
    for member in {member for member, _ in views}.difference(*(table.members for table in tables)):
        drafts[member].doubts.append(f"No gene_key was tried: only {_MOST_GENE_TABLES} different vars are compared.")
    named = [table for table in tables if table.names]
    for table, (key, overlap) in zip(named, gene_keys.best_keys(named), strict=True):
        names = some(table.names[key][:2].to_pylist())
        for member in table.members:
            if key != table.key and member.spec.gene_key is None:
                drafts[member].guesses["gene_key"] = Guess(key, f"Names such as {names} overlap best.")
            elif key != table.key:
                drafts[member].doubts.append(f"The gene_key {key!r}, with names such as {names}, overlaps better.")
            if overlap < _POOR_OVERLAP:
                drafts[member].doubts.append("No var column overlaps well. Another species? See the option gene_map.")
    return drafts


def _one_setting_suits_all(dataset: Dataset, given: DatasetConfig, drafts: dict[Member, SourceDraft]) -> bool:
    """Then folders and globs can stay as they were given, and take in files that are added later."""
    first = drafts[dataset.members[0]].options
    return (given.skip_bad or not dataset.skipped) and all(draft.options == first for draft in drafts.values())


def _own_options(member: Member, given: DatasetConfig) -> dict[str, Any]:
    """Its path, its id unless that is its file's name, and the options in which it differs from its dataset."""
    spec = member.spec
    own = {name: value for name in SourceOptions.model_fields if (value := getattr(spec, name)) != getattr(given, name)}
    return {"path": spec.path, "id": None if member.id == os.path.basename(spec.path) else member.id, **own}


def _settings(options: dict[str, Any], guesses: dict[str, Guess]) -> list[str]:
    return [*map(setting, options, options.values()), *(setting(key, *guess) for key, guess in guesses.items())]


def _renames(dataset: Dataset, description: pb.DescribeResponse, given: dict[str, str]) -> Iterator[str]:
    for old, new in given.items():
        yield f"rename.{setting(old, new)}"
    for new, others in columns.alike_columns(dataset, description.columns).items():
        for old in (old for old in others if old not in given):
            yield f"rename.{setting(old, new, 'The names are alike. Check that the labels or units are too.')}"


def _omissions(dataset: Dataset) -> Iterator[str]:
    if dataset.skipped:
        yield f"Sources that cannot be opened are left out ({len(dataset.skipped):,}), such as {dataset.skipped[0]}"
    specs = (member.spec for member in dataset.members)
    if any(spec.secrets != UrlSecrets() or spec.tiledb_config or "?" in (spec.gene_table or "") for spec in specs):
        yield "URLs' logins and queries, and tiledb_config, may be secret and are left out. Add them again."


def _tally(drafts: dict[Member, SourceDraft]) -> Iterator[str]:
    tally = Counter(pair for draft in drafts.values() for pair in draft.options.items())
    for (option, value), count in tally.most_common(_MOST_LISTED):
        yield comment(f"The manifest guesses {setting(option, value)} for {count:,} of {len(drafts):,} sources.")


def _doubts(drafts: dict[Member, SourceDraft]) -> list[str]:
    holders: dict[str, list[str]] = {}
    for member, draft in drafts.items():
        for doubt in draft.doubts:
            holders.setdefault(doubt, []).append(member.id)
    return [comment(f"{some(ids, 3)}: {doubt}") for doubt, ids in holders.items()]
