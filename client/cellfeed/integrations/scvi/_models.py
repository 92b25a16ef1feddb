"""A streamed scvi-tools model, made an ordinary one on an AnnData."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cellfeed import _checks as check
from cellfeed.integrations._scvi_setup import TrainedSetup
from cellfeed_proto.errors import Error, need, short, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.scales import IN_WORDS, LOGS, NORMALISED, SIGNED

scvi = need("scvi", "scvi", "in_memory")
anndata = need("anndata", "scvi", "in_memory")
sparse = need("scipy.sparse", "scvi", "in_memory")

_SAMPLED_CELLS = 200
_LEAST_LEVELS = 3  # Of distinct values in a cell, for their ratios to prove anything.


def in_memory(model: Any, adata: Any, *, allow: Sequence[str] = ()) -> Any:
    """A model of scvi-tools' own class with these weights and codes, on a copy of `adata` cut to the model's genes.

    The counts are those in the model's layer if `adata` has it, else in X, where `client.read` puts any layer.
    Values that are plainly not counts are refused, unless `allow` has "not_counts".
    """
    kinds = (scvi.model.SCVI, scvi.model.SCANVI, scvi.model.TOTALVI)
    kind = next((kind for kind in kinds if isinstance(model, kind)), None)
    if kind is None:
        raise Error(f"model is a {type(model).__name__}; pass an SCVI, SCANVI or TOTALVI")
    if not isinstance(adata, anndata.AnnData):
        raise Error(f"adata={short(adata)} is not an AnnData; pass what client.read returns")
    setup = TrainedSetup(model.registry)
    cells = _cells_for(setup, adata)
    check.judge(_not_counts(setup, adata), check.allowed(allow))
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


def _not_counts(setup: TrainedSetup, adata: Any) -> Iterator[Finding]:
    layer = setup.layer if setup.layer in adata.layers else None
    sample = sparse.csr_matrix((adata.layers[layer] if layer else adata.X)[:: adata.n_obs // _SAMPLED_CELLS + 1])
    if kind := _proven_scale(sample):
        place = f"adata.layers[{layer!r}]" if layer else "adata.X"
        remedy = "read the layer of counts with layer=" if setup.layer == "X" else f"read it with layer={setup.layer!r}"
        yield Finding("not_counts", f"the model needs counts, and {place} holds {IN_WORDS[kind]}", remedy)


def _proven_scale(sample: Any) -> str | None:
    """Scaled counts are whole multiples of a cell's least value, whatever the genes. SoupX's fractions are not."""
    if (sample.data < 0).any():
        return SIGNED
    if (sample.data == sample.data.round()).all():
        return None
    cells = [np.unique(values[values > 0]).astype(float) for values in np.split(sample.data, sample.indptr[1:-1])]
    cells = [levels for levels in cells if len(levels) >= _LEAST_LEVELS and not _are_whole(levels)]
    for kind, undo in ((NORMALISED, np.asarray), (LOGS, np.expm1)):
        with np.errstate(all="ignore"):
            ratios = [undo(levels[1:_LEAST_LEVELS]) / undo(levels[0]) for levels in cells]
            n_scaled = sum(_are_whole(ratio) and ratio[0] > 1.5 for ratio in ratios)
        if n_scaled > sample.shape[0] / 4:
            return kind
    return None


def _are_whole(values: Any) -> bool:
    return bool((abs(values - values.round()) < 1e-3).all())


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
