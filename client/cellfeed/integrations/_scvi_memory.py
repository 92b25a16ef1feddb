"""A streamed scvi-tools model, made an ordinary one on an AnnData."""

import copy
import inspect
from typing import Any

from cellfeed.integrations._scvi_setup import TrainedSetup
from cellfeed_proto.errors import Error, need, short, some

scvi = need("scvi", "scvi", "in_memory")
anndata = need("anndata", "scvi", "in_memory")


def in_memory(model: Any, adata: Any) -> Any:
    """A model of scvi-tools' own class with these weights and codes, on a copy of `adata` cut to the model's genes.

    The counts are those in the model's layer if `adata` has it, else in X, where `client.read` puts any layer.
    """
    kinds = (scvi.model.SCVI, scvi.model.SCANVI, scvi.model.TOTALVI)
    kind = next((kind for kind in kinds if isinstance(model, kind)), None)
    if kind is None:
        raise Error(f"model is a {type(model).__name__}; pass an SCVI, SCANVI or TOTALVI")
    if not isinstance(adata, anndata.AnnData):
        raise Error(f"adata={short(adata)} is not an AnnData; pass what client.read returns")
    setup = TrainedSetup(model.registry)
    cells = _cells_for(setup, adata)
    set_up(kind, cells, model.registry)
    ordinary = kind(cells, **_options_of(model))
    if kind is scvi.model.SCANVI:  # It sizes its classifier by the labels that these cells happen to have.
        ordinary.module, ordinary.n_labels = copy.deepcopy(model.module), model.module.n_labels
    else:
        ordinary.module.load_state_dict(model.module.state_dict())
    ordinary.to_device(model.device)
    ordinary.module.eval()
    ordinary.is_trained_, ordinary.history_ = model.is_trained_, copy.deepcopy(model.history_)
    return ordinary


def set_up(kind: Any, cells: Any, registry: Any) -> None:
    """Calls `setup_anndata` with the registry's keys and codes."""
    setup = TrainedSetup(registry)
    arguments = {**registry["setup_args"], "unlabeled_category": setup.keys.unlabeled_category}
    arguments["layer"] = setup.layer if setup.layer in cells.layers else None
    taken = inspect.signature(kind.setup_anndata).parameters
    arguments = {name: value for name, value in arguments.items() if name in taken}
    kind.setup_anndata(cells, source_registry=copy.deepcopy(registry), **arguments)


def _options_of(model: Any) -> dict[str, Any]:
    options = dict(model.init_params_["non_kwargs"])
    for more in model.init_params_["kwargs"].values():
        options.update(more)
    options.pop("datamodule", None)
    return options


def _columns_of(genes: tuple[str, ...], names: Any) -> Any:
    """Where the model's genes are among `names`. Symbols repeat in 10x files, so they cannot index an AnnData."""
    if tuple(names) == genes:
        return slice(None)
    remedy = "read it with genes=model.get_var_names()"
    if absent := [gene for gene in genes if gene not in names]:
        raise Error(f"adata lacks {len(absent):,} of the model's genes: {some(absent)}; {remedy}")
    if repeated := sorted(set(names[names.duplicated()]) & set(genes)):
        raise Error(f"adata has several genes named {some(repeated)}; {remedy}")
    return names.get_indexer_for(list(genes))


def _cells_for(setup: TrainedSetup, adata: Any) -> Any:
    cells, keys = adata[:, _columns_of(setup.genes, adata.var_names)].copy(), setup.keys
    if keys.labels_key is not None and keys.unlabeled_category is not None:
        labels = cells.obs.reindex(columns=[keys.labels_key])[keys.labels_key].astype(object)
        cells.obs[keys.labels_key] = labels.where(labels.notna(), keys.unlabeled_category).astype("category")
    for name in (*setup.mappings, *keys.continuous_covariate_keys):
        if name not in cells.obs:
            raise Error(f"adata.obs has no {name!r}, which the model needs; read it with that column in obs=")
        if cells.obs[name].isna().any():
            raise Error(f"some cells of adata have no {name!r}; leave them out with where=")
    if setup.proteins is not None:
        key, names = setup.proteins.modality, setup.proteins.names
        if not set(names) <= set(getattr(cells.obsm.get(key), "columns", ())):
            raise Error(f"adata.obsm has no table {key!r} of the model's proteins; read it with the data module's read")
        cells.obsm[key] = cells.obsm[key][names]
    for name, labels in setup.mappings.items():
        known = {*labels, keys.unlabeled_category} if name == keys.labels_key else set(labels)
        if new := [label for label in cells.obs[name].unique() if label not in known]:
            remedy = "leave those cells out here, and map them with load_query_data"
            raise Error(f"{name!r} has values that the model does not know: {some(new)}; {remedy}")
    return cells
