"""What a trained scvi-tools model's registry says about the data that it expects."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cellfeed import _checks as check
from cellfeed.integrations._scvi_proteins import Proteins
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding


class Keys(NamedTuple):
    """The arguments of `setup_anndata` that name columns. None and () stand for not given."""

    batch_key: str | None
    labels_key: str | None
    unlabeled_category: Any
    categorical_covariate_keys: tuple[str, ...]
    continuous_covariate_keys: tuple[str, ...]


class TrainedSetup:
    """Reads registries made by `setup_anndata` and by a data module alike."""

    def __init__(self, registry: Any) -> None:
        if not isinstance(registry, Mapping) or "X" not in registry.get("field_registries", ()):
            raise Error(f"registry={short(registry)} is not a model's registry; pass model.registry")
        states = {name: entry["state_registry"] for name, entry in registry["field_registries"].items()}
        batch, labels, categorical, continuous = (
            states.get(name, {}) for name in ("batch", "labels", "extra_categorical_covs", "extra_continuous_covs")
        )
        arguments = registry.get("setup_args") or {}
        self.genes = check.texts("the registry's genes", states["X"]["column_names"])
        self.layer: str = arguments.get("layer") or "X"
        self.size_factor_key: str | None = arguments.get("size_factor_key")
        self.keys = Keys(
            _column(batch, "_scvi_batch"),
            _column(labels, "_scvi_labels"),
            labels.get("unlabeled_category"),
            check.texts("the registry's covariates", categorical.get("field_keys")),
            check.texts("the registry's covariates", continuous.get("columns")),
        )
        covariates = categorical.get("mappings") or categorical.get("mapping") or {}
        lists: list[tuple[str | None, Any]] = [
            (name, covariates[name]) for name in self.keys.categorical_covariate_keys
        ]
        lists += [(self.keys.batch_key, batch.get("categorical_mapping"))]
        lists += [(self.keys.labels_key, labels.get("categorical_mapping"))]
        self.mappings: dict[str, list[Any]] = {}  # Each column's labels, in the order of their codes.
        for name, listed in lists:
            if name is not None:
                found = [check.scalar(label) for label in listed]
                known = self.mappings.get(name, [])
                if found[: len(known)] != known:
                    raise Error(f"the registry codes {name!r} in two ways; train with a copy of the column for one")
                self.mappings[name] = found
        self.proteins = _proteins(states, arguments) if states.get("proteins") else None

    def complete(self, given: Keys) -> Keys:
        """The model's keys, with which those given must agree."""
        keys = self.keys
        last_label = self.mappings[keys.labels_key][-1] if keys.labels_key else None
        if keys.unlabeled_category is None and given.unlabeled_category == last_label:
            keys = keys._replace(unlabeled_category=given.unlabeled_category)  # scANVI, starting from scVI.
        for name, mine, trained in zip(Keys._fields, given, keys, strict=True):
            if mine not in (None, (), trained):
                raise Error(f"{name}={short(mine)} but the registry's model has {short(trained)}; leave {name} out")
        return keys

    def other_genes(self, given: Any) -> Iterator[Finding]:
        """The model's genes are served in its order, so a list of others could not be heeded."""
        if given is not None and set(check.texts("genes", given)) != set(self.genes):
            yield Finding("unlike_model", "genes= differs from the genes of the registry's model", "leave genes out")


def _proteins(states: Mapping[str, Any], arguments: Mapping[str, Any]) -> Proteins:
    if arguments.get("panel_key") is not None:
        raise Error("the registry's model has a panel_key, which is not served; use it on an AnnData")
    names = [str(name) for name in states["proteins"]["column_names"]]
    measured = np.ones((len(states["batch"]["categorical_mapping"]), len(names)), bool)
    for code, mask in states["proteins"].get("protein_batch_mask", {}).items():
        measured[int(code)] = mask
    key = arguments.get("protein_expression_obsm_key") or arguments["modalities"]["protein_layer"]
    return Proteins(key, names, measured)


def _column(state: Mapping[str, Any], placeholder: str) -> str | None:
    """With no key, scvi-tools makes up a column of zeros."""
    key = state.get("original_key")
    return None if key == placeholder else key
