"""The registry that describes a data module's cells to scvi-tools."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scvi

from cellfeed.integrations._scvi_proteins import Proteins
from cellfeed.integrations._scvi_setup import Keys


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
