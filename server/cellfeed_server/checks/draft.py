"""`inspect --write-config`: a cellfeed.toml with the options that were given, and commented guesses at the rest."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cellfeed_proto.errors import Error, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.catalog.ids import path_parts
from cellfeed_server.checks import columns, gene_keys, values
from cellfeed_server.config.options import SourceOptions, SourceSpec, UrlSecrets
from cellfeed_server.config.settings import FORMAT, Config, DatasetConfig
from cellfeed_server.config.writing import comment, portable, setting, toml_key
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.served import Served

_MOST_GENE_TABLES = 500
_MOST_LISTED = 100  # More sources than this go in a manifest.
_MOST_FINDINGS = 10
_POOR_OVERLAP = 0.5
_SOURCE_LISTS = ("paths", "manifest", "sources")
_AS_GIVEN = "As it was given. It stands for whatever is there and is not listed above."


class Guess(NamedTuple):
    value: str
    why: str


class SourceDraft(NamedTuple):
    guesses: dict[str, Guess]  # By option.
    mended: set[str]  # The codes of the findings that no longer hold for it, with all sources' guesses.

    @property
    def options(self) -> dict[str, str]:
        return {option: guess.value for option, guess in self.guesses.items()}


def refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        raise Error(f"{path}: it exists, and --write-config replaces nothing; remove it, or give another name")


def write_config(path: str, config: Config, described: list[tuple[Served, pb.DescribeResponse]]) -> list[str]:
    """Returns the files written: the config, and a manifest for each dataset that needs a long list of sources."""
    folder, manifests = os.path.dirname(os.path.abspath(path)), dict[str, str]()
    lines = [
        comment("Drafted by `cellfeed inspect`. Each setting with a comment is a guess: check it before you serve."),
        setting("version", FORMAT),
    ]
    if server := portable(config.server.model_dump(exclude_unset=True), folder):
        lines += ["", "[server]", *map(setting, server, server.values())]
    for number, (served, description) in enumerate(described, 1):
        dataset = served.dataset
        table, given = f"datasets.{toml_key(dataset.name)}", config.datasets[dataset.name]
        drafts, options = _draft_sources(dataset), portable(given.model_dump(exclude_unset=True), folder)
        renames = list(_renames(dataset, description, options.pop("rename", {})))
        lines += ["", f"[{table}]", *map(comment, _omissions(served)), *_left_to_do(description, drafts)]
        if _one_setting_suits_all(drafts):
            lines += [*_settings(options, drafts[dataset.members[0]].guesses), *renames]
            continue
        lines += _settings({key: value for key, value in options.items() if key not in _SOURCE_LISTS}, {})
        entries = {member: portable(_member_entry(member, given), folder) for member in dataset.members}
        others = [portable(_entry(spec, given), folder) for spec in _other_entries(dataset, given)]
        if len(entries) + len(others) > _MOST_LISTED:
            manifest = f"{os.path.splitext(path)[0]}.sources{number if len(described) > 1 else ''}.json"
            rows = [entry | drafts[member].options for member, entry in entries.items()] + others
            manifests[manifest] = "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
            lines += [*_settings(portable({"manifest": manifest}, folder), {}), *_tally(drafts)]
            lines += renames
            continue
        lines += renames
        for member, entry in entries.items():
            lines += ["", f"[[{table}.sources]]", *_settings(entry, drafts[member].guesses)]
        for entry in others:
            lines += ["", f"[[{table}.sources]]", *_settings(entry, {}), comment(_AS_GIVEN)]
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
    drafts = {member: SourceDraft({}, {"misnamed_column"}) for member in dataset.members}
    views = []
    for member, draft in drafts.items():
        main = dataset.layers["X"].views.get(member) if "X" in dataset.layers else None
        layer = values.better_layer(member, main) if member.spec.layer is None else None
        if layer is not None:
            draft.guesses["layer"] = Guess(layer, "Its sampled values are counts, and X has none.")
            draft.mended.add("mixed_scales")
        if (view := main if layer is None else member.layers[layer]) is not None and member.gene_map is None:
            views.append((member, view))  # A gene map is written for the key in use.
    named = [table for table in gene_keys.gene_tables(views, _MOST_GENE_TABLES) if table.names]
    for table, (key, overlap) in zip(named, gene_keys.best_keys(named), strict=True):
        names = some(table.names[key][:2].to_pylist())
        for member in table.members:
            if key != table.key and member.spec.gene_key is not None:
                continue
            if key != table.key:
                drafts[member].guesses["gene_key"] = Guess(key, f"Names such as {names} overlap best.")
            if overlap >= _POOR_OVERLAP:
                drafts[member].mended.add("unlike_genes")
    return drafts


def _left_to_do(description: pb.DescribeResponse, drafts: dict[Member, SourceDraft]) -> list[str]:
    """The refusals that the guesses do not mend, as comments."""
    mended = {member.id: draft.mended for member, draft in drafts.items()}
    lines = []
    for finding in map(Finding.of, description.findings):
        left = tuple(source for source in finding.sources if finding.code not in mended.get(source, ()))
        if finding.is_refusal and (left or not finding.sources):
            lines.append(comment(f"Still to mend ({finding.code}): {replace(finding, sources=left)}"))
    return lines[:_MOST_FINDINGS]


def _one_setting_suits_all(drafts: dict[Member, SourceDraft]) -> bool:
    first, *others = drafts.values()
    return all(draft.options == first.options for draft in others)


def _entry(spec: SourceSpec, given: DatasetConfig) -> dict[str, Any]:
    """Its path and id, and the options in which it differs from its dataset."""
    own = {name: value for name in SourceOptions.model_fields if (value := getattr(spec, name)) != getattr(given, name)}
    return {"path": spec.path, "id": spec.id, **own}


def _member_entry(member: Member, given: DatasetConfig) -> dict[str, Any]:
    """With the id that it has now, unless its file's name gives that."""
    by_name = member.id == os.path.basename(member.spec.path)
    return _entry(member.spec, given) | {"id": None if by_name else member.id}


def _other_entries(dataset: Dataset, given: DatasetConfig) -> list[SourceSpec]:
    """Folders, globs, and files that did not open. They stay, so that the draft loses no source, now or later."""
    opened = {tuple(path_parts(member.spec.path)) for member in dataset.members}
    return [entry.spec for entry in given.entries() if tuple(path_parts(entry.spec.path)) not in opened]


def _settings(options: dict[str, Any], guesses: dict[str, Guess]) -> list[str]:
    return [*map(setting, options, options.values()), *(setting(key, *guess) for key, guess in guesses.items())]


def _renames(dataset: Dataset, description: pb.DescribeResponse, given: dict[str, str]) -> Iterator[str]:
    for old, new in given.items():
        yield f"rename.{setting(old, new)}"
    for new, others in columns.alike_columns(dataset, description.columns).items():
        for old in (old for old in others if old not in given):
            yield f"rename.{setting(old, new, 'The names are alike. Check that the labels or units are too.')}"


def _omissions(served: Served) -> Iterator[str]:
    if served.skipped:
        yield f"Mend what cannot be served ({len(served.skipped):,}), or set skip_bad. First: {served.skipped[0]}"
    specs = (member.spec for member in served.dataset.members)
    if any(
        spec.secrets != UrlSecrets() or spec.tiledb_config or "?" in f"{spec.cell_table}{spec.gene_table}"
        for spec in specs
    ):
        yield "URLs' logins and queries, and tiledb_config, may be secret and are left out. Add them again."


def _tally(drafts: dict[Member, SourceDraft]) -> Iterator[str]:
    tally = Counter(pair for draft in drafts.values() for pair in draft.options.items())
    for (option, value), count in tally.most_common(_MOST_LISTED):
        yield comment(f"The manifest guesses {setting(option, value)} for {count:,} of {len(drafts):,} sources.")
