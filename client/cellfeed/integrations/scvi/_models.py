"""Models beside scvi-tools' own: a totalVI that takes a data module, and a streamed model made an ordinary one."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import anndata
import numpy as np
import scvi

from cellfeed import _checks as check
from cellfeed.integrations.scvi._proteins import Proteins
from cellfeed.integrations.scvi._registry import TrainedSetup
from cellfeed_proto.errors import Error, need, short, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.scales import IN_WORDS, LOGS, NORMALISED, SIGNED

pd = need("pandas", "scvi", "TOTALVI")
sparse = need("scipy.sparse", "scvi", "TOTALVI")

_WARMUP_STEPS_A_CELL = 0.75  # totalVI's own default.
_SAMPLED_CELLS = 200
_LEAST_LEVELS = 3  # Of distinct values in a cell, for their ratios to prove anything.


class TOTALVI(scvi.model.TOTALVI):
    """Build it with `TOTALVI(datamodule=module)`. Other options are those of scvi-tools' class, which loads its saves.

    That class sizes its networks from an AnnData, so it is given a small stand-in, which no result is taken from.
    """

    def __init__(
        self, adata: Any = None, registry: Mapping[str, Any] | None = None, datamodule: Any = None, **options: Any
    ) -> None:
        self._stand_in = None
        own = {}
        if adata is None:
            registry, proteins = _described(registry, datamodule, options)
            adata = self._stand_in = _stand_in(TrainedSetup(registry), proteins)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They would be about the stand-in.
                set_up(type(self), adata, registry)
            if proteins.sample is None:
                own["empirical_protein_background_prior"] = False
        super().__init__(adata, **{**options, **own})
        self.init_params_ = {"non_kwargs": {}, "kwargs": {"options": options}}

    def train(self, max_epochs: int | None = None, *, datamodule: Any = None, **options: Any) -> Any:
        """Early stopping and lowering the rate on a plateau are on only if the data module has a `val` stream."""
        if datamodule is None:
            self._validate_anndata()
            return super().train(max_epochs, **options)
        if _inputs(datamodule.registry) != _inputs(self.registry):
            raise Error("the data module's genes, proteins or batches are not the model's; give it model.registry")
        defaults = {
            "early_stopping": datamodule.n_val > 0,
            "reduce_lr_on_plateau": datamodule.n_val > 0,
            "n_steps_kl_warmup": int(_WARMUP_STEPS_A_CELL * datamodule.n_obs),
        }
        if max_epochs is None:
            max_epochs = scvi.model._utils.get_max_epochs_heuristic(datamodule.n_obs)
        self._data_splitter_cls = lambda *_, **__: datamodule
        try:
            return super().train(max_epochs, **{**defaults, **options})
        finally:
            del self._data_splitter_cls

    def save(
        self,
        dir_path: str,
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        **options: Any,
    ) -> None:
        """As scvi-tools' own. A streamed model has no cells for `save_anndata`."""
        if save_anndata:
            self._validate_anndata()
        super().save(dir_path, prefix, overwrite, save_anndata, **options)

    def _validate_anndata(self, adata: Any = None, copy_if_view: bool = True) -> Any:
        """Every method of scvi-tools that falls back on the model's own cells comes through here."""
        if adata is None and self.adata is self._stand_in:
            raise Error("a streamed model holds no cells; pass datamodule= or dataloader=, or use in_memory")
        return super()._validate_anndata(adata, copy_if_view)


def _described(registry: Any, datamodule: Any, options: Mapping[str, Any]) -> tuple[Any, Proteins]:
    """`load` gives a saved model's registry, and the weights afterwards."""
    if registry is not None and registry.get("setup_method_name") != "setup_datamodule":
        proteins = TrainedSetup(registry).proteins
    else:
        registry = getattr(datamodule, "registry", None)
        proteins = getattr(datamodule, "_proteins", None)
    if proteins is None:
        raise Error("TOTALVI needs proteins to model; pass datamodule=ScviDataModule(..., proteins=...)")
    if not options.get("use_observed_lib_size", True):
        raise Error("use_observed_lib_size=False needs every cell in memory; leave it out")
    if options.get("override_missing_proteins") and not proteins.measured.any(1).all():
        raise Error("override_missing_proteins would train on zeros for cells that have no proteins; leave it out")
    return registry, proteins


def _inputs(registry: Mapping[str, Any]) -> Any:
    setup = TrainedSetup(registry)
    proteins = setup.proteins and (setup.proteins.names, setup.proteins.measured.tolist())
    return setup.genes, setup.keys, setup.mappings, proteins


def _stand_in(setup: TrainedSetup, proteins: Proteins) -> Any:
    """Cells from which totalVI finds the stream's background prior, and the proteins that each batch has measured."""
    sample = proteins.sample
    if sample is None:  # Twice, since scvi-tools cannot set up a single cell.
        sample = pd.concat([pd.DataFrame(proteins.measured)] * 2)
    codes = sample.index.to_numpy()
    counts = sample.to_numpy(np.float32, copy=True)
    unseen = proteins.measured & (sample.groupby(level=0).sum() == 0).to_numpy()
    counts[np.unique(codes, return_index=True)[1]] += unseen

    n_cells = len(codes)
    keys = setup.keys
    obs = {name: [labels[0]] * n_cells for name, labels in setup.mappings.items()}
    obs |= {name: [0.0] * n_cells for name in keys.continuous_covariate_keys}
    if keys.batch_key is not None:
        obs[keys.batch_key] = [setup.mappings[keys.batch_key][code] for code in codes]
    one_count = (np.ones(n_cells, np.float32), np.zeros(n_cells, np.int32), np.arange(n_cells + 1))
    cells = anndata.AnnData(
        sparse.csr_matrix(one_count, (n_cells, len(setup.genes))),
        obs=pd.DataFrame(obs, np.arange(n_cells).astype(str)),
        var=pd.DataFrame(index=list(setup.genes)),
    )
    if setup.layer != "X":
        cells.layers[setup.layer] = cells.X
    cells.obsm[proteins.modality] = pd.DataFrame(counts, cells.obs_names, proteins.names)
    return cells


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
        ordinary.module = copy.deepcopy(model.module)
        ordinary.n_labels = model.module.n_labels
    else:
        ordinary.module.load_state_dict(model.module.state_dict())
    ordinary.to_device(model.device)
    ordinary.module.eval()
    ordinary.is_trained_ = model.is_trained_
    ordinary.history_ = copy.deepcopy(model.history_)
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
    cells = adata[:, _columns_of(setup.genes, adata.var_names)].copy()
    keys = setup.keys
    if keys.labels_key is not None and keys.unlabeled_category is not None:
        labels = cells.obs.reindex(columns=[keys.labels_key])[keys.labels_key].astype(object)
        cells.obs[keys.labels_key] = labels.where(labels.notna(), keys.unlabeled_category).astype("category")
    for name in (*setup.mappings, *keys.continuous_covariate_keys):
        if name not in cells.obs:
            raise Error(f"adata.obs has no {name!r}, which the model needs; read it with that column in obs=")
        if cells.obs[name].isna().any():
            raise Error(f"some cells of adata have no {name!r}; leave them out with where=")
    if setup.proteins is not None:
        key = setup.proteins.modality
        names = setup.proteins.names
        if not set(names) <= set(getattr(cells.obsm.get(key), "columns", ())):
            raise Error(f"adata.obsm has no table {key!r} of the model's proteins; read it with the data module's read")
        cells.obsm[key] = cells.obsm[key][names]
    for name, labels in setup.mappings.items():
        known = {*labels, keys.unlabeled_category} if name == keys.labels_key else set(labels)
        if new := [label for label in cells.obs[name].unique() if label not in known]:
            remedy = "leave those cells out here, and map them with load_query_data"
            raise Error(f"{name!r} has values that the model does not know: {some(new)}; {remedy}")
    return cells
