"""totalVI for a data module. scvi-tools' own class takes neither a registry nor a data module."""

import warnings
from collections.abc import Mapping
from typing import Any

import anndata
import numpy as np
import scvi

from cellfeed.integrations._scvi_memory import set_up
from cellfeed.integrations._scvi_proteins import Proteins
from cellfeed.integrations._scvi_setup import TrainedSetup
from cellfeed_proto.errors import Error, need

pd, sparse = (need(module, "scvi", "TOTALVI") for module in ("pandas", "scipy.sparse"))

_WARMUP_STEPS_A_CELL = 0.75  # totalVI's own default.


class TOTALVI(scvi.model.TOTALVI):
    """Build it with `TOTALVI(datamodule=module)`. Other options are those of scvi-tools' class, which loads its saves.

    That class sizes its networks from an AnnData, so it is given a small stand-in, which no result is taken from.
    """

    def __init__(
        self, adata: Any = None, registry: Mapping[str, Any] | None = None, datamodule: Any = None, **options: Any
    ) -> None:
        self._stand_in, own = None, {}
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

    def save(self, dir_path: str, prefix: str | None = None, overwrite: bool = False, save_anndata: bool = False,
             **options: Any) -> None:  # fmt: skip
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
        registry, proteins = getattr(datamodule, "registry", None), getattr(datamodule, "_proteins", None)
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
    codes, counts = sample.index.to_numpy(), sample.to_numpy(np.float32, copy=True)
    unseen = proteins.measured & (sample.groupby(level=0).sum() == 0).to_numpy()
    counts[np.unique(codes, return_index=True)[1]] += unseen

    n_cells, keys = len(codes), setup.keys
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
