"""The registry that describes cells to scvi-tools: reading a trained model's, and writing a data module's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scvi

from cellfeed import _checks as check
from cellfeed.integrations.scvi._proteins import Proteins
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


def registry_of(
    keys: Keys,
    mappings: Mapping[str, list[Any]],
    proteins: Proteins | None,
    n_obs: int,
    genes: list[str],
    layer: str,
    size_factor_key: str | None,
) -> dict[str, Any]:
    def field(where: str | None, key: str | None, state: dict[str, Any], **summary: int) -> dict[str, Any]:
        location = {} if where is None else {"attr_name": where, "attr_key": key}
        return {"data_registry": location, "state_registry": state, "summary_stats": summary}

    def coded(name: str, key: str | None, labels: list[Any], **more: Any) -> dict[str, Any]:
        state = {"categorical_mapping": np.array(labels, object), "original_key": key or f"_scvi_{name}", **more}
        return field("obs", f"_scvi_{name}", state, **{f"n_{name}": len(labels)})

    def covariates(kind: str, names: Sequence[str], state: dict[str, Any]) -> dict[str, Any]:
        name = f"extra_{kind}_covs"
        return field("obsm" if names else None, f"_scvi_{name}", state if names else {}, **{f"n_{name}": len(names)})

    batches, classes = (mappings.get(key or "", [0]) for key in (keys.batch_key, keys.labels_key))
    lists = {name: np.array(mappings[name], object) for name in keys.categorical_covariate_keys}
    # scvi-tools reads "mappings" in one place and "mapping" in another.
    categorical = {
        "field_keys": [*lists],
        "n_cats_per_key": [len(labels) for labels in lists.values()] or None,
        "mapping": lists,
        "mappings": lists,
    }
    shape = {"n_obs": n_obs, "n_vars": len(genes), "column_names": np.array(genes, object)}
    registry: dict[str, Any] = {
        "scvi_version": scvi.__version__,
        "model_name": "SCVI" if keys.unlabeled_category is None else "SCANVI",
        "setup_method_name": "setup_datamodule",
        "setup_args": {
            "layer": None if layer == "X" else layer,
            "batch_key": keys.batch_key,
            "labels_key": keys.labels_key,
            "sample_key": None,
            "size_factor_key": size_factor_key,
            "categorical_covariate_keys": list(keys.categorical_covariate_keys) or None,
            "continuous_covariate_keys": list(keys.continuous_covariate_keys) or None,
        },
        "field_registries": {
            "X": field("X", None, shape, n_vars=len(genes), n_cells=n_obs),
            "batch": coded("batch", keys.batch_key, batches),
            "labels": coded("labels", keys.labels_key, classes, unlabeled_category=keys.unlabeled_category),
            "sample": coded("sample", None, [0]),
            "ind_x": field("obs", "_indices", {}),
            "size_factor": field(size_factor_key and "obs", size_factor_key, {}),
            "extra_categorical_covs": covariates("categorical", keys.categorical_covariate_keys, categorical),
            "extra_continuous_covs": covariates(
                "continuous", keys.continuous_covariate_keys, {"columns": list(keys.continuous_covariate_keys)}
            ),
        },
    }
    if proteins is not None:
        registry["model_name"] = "TOTALVI"
        registry["setup_args"]["protein_expression_obsm_key"] = proteins.modality
        registry["field_registries"]["proteins"] = field(
            "obsm", proteins.modality, proteins.state(), n_proteins=len(proteins.names)
        )
    return registry
