"""A data module for scVI, scANVI and totalVI."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from cellfeed import _checks as check
from cellfeed._client import Client, column_names
from cellfeed._connection import Address, connection_of
from cellfeed._dataset import InnerDataset, RemoteDataset
from cellfeed._internals import internals
from cellfeed._options import Labels, Sequential
from cellfeed._query import SELECTION, needs_matrix
from cellfeed._sources import KeptSources, given_sources
from cellfeed._steps.scale import Log1p, Normalize
from cellfeed.integrations.lightning import Options, RemoteDataModule, overridden
from cellfeed_proto.errors import Error, need, some
from cellfeed_proto.findings import CODES, Finding, Refused
from cellfeed_proto.labels import spelling
from cellfeed_proto.native import Array
from cellfeed_proto.scales import unfit_values

scvi = need("scvi", "scvi", "ScviDataModule")
import torch  # noqa: E402  (after the check that names the extra)

from cellfeed.integrations.scvi._models import TOTALVI, in_memory  # noqa: E402
from cellfeed.integrations.scvi._proteins import SOURCE, Proteins, add_proteins, short_panels, survey  # noqa: E402
from cellfeed.integrations.scvi._registry import Keys, TrainedSetup, registry_of  # noqa: E402

__all__ = ["TOTALVI", "ScviDataModule", "in_memory"]
_PROTEIN_BATCH = 8_192
_COMPARED_CELLS = 100
_UNMEASURED = "unmeasured_features"
_WHOLE: Options = {"order": Sequential(), "drop_last": False, "repeat": False, "rank": 0, "world_size": 1}


class ScviDataModule(RemoteDataModule):
    """Build a model with `SCVI(registry=module.registry)`, and pass `datamodule=module` to `train` and `save`.

    Inference takes `dataloader=module.inference_dataloader()`. Cells with no label count as `unlabeled_category`.
    Given a trained model's `registry`, the module serves other data with that model's keys, layer, genes and codes.
    `proteins` names the modality for `TOTALVI(datamodule=module)`. Values that are not counts are refused: for a model
    with `gene_likelihood="normal"`, pass `allow=["not_counts"]`.
    """

    def __init__(
        self,
        address: Address,
        dataset: str | None = None,
        *,
        batch_key: str | None = None,
        labels_key: str | None = None,
        unlabeled_category: str | None = None,
        categorical_covariate_keys: Sequence[str] = (),
        proteins: str | None = None,
        continuous_covariate_keys: Sequence[str] = (),
        batch_size: int = 128,
        registry: Mapping[str, Any] | None = None,
        train: Options | None = {},  # noqa: B006
        val: Options | None = None,
        **shared: Any,
    ) -> None:
        if "modalities" in shared:
            raise Error("ScviDataModule feeds one modality beside X, totalVI's; name it with proteins=")
        if fixed := [name for name in ("obs", "layout", "dtype", "transform", "device") if name in shared]:
            raise Error(f"ScviDataModule sets {some(fixed)} itself; leave that out")
        keys = Keys(
            batch_key,
            labels_key,
            unlabeled_category,
            check.texts("categorical_covariate_keys", categorical_covariate_keys),
            check.texts("continuous_covariate_keys", continuous_covariate_keys),
        )
        super().__init__(address, dataset, train=None)
        self._modality = None if proteins is None else check.text("proteins", proteins)
        streams = {"train": train, "val": val, "test": shared.pop("test", None), "predict": shared.pop("predict", None)}
        self._shared = {**shared, "batch_size": batch_size}
        self._setup: tuple[Keys, Any, dict[str, Any], Options] = keys, registry, streams, dict(self._shared)
        self._set_up(keys, registry, streams, shared)

    def _set_up(
        self,
        keys: Keys,
        registry: Mapping[str, Any] | None,
        streams: dict[str, Any],
        shared: Options,
    ) -> None:
        # Data that a model is to label need not have labels, unless the caller says that it does.
        self._labels_optional = keys.labels_key is None
        self._findings: list[Finding] = []  # Those that hold for every stream.
        self._size_factor_key: str | None = None
        trained = None if registry is None else TrainedSetup(registry)
        if trained is not None:
            keys = trained.complete(keys)
            self._take_matrix_of(trained, shared)
        self._batch_key = keys.batch_key
        self._labels_key = keys.labels_key
        self._unlabeled = keys.unlabeled_category
        self._categorical = keys.categorical_covariate_keys
        self._continuous = keys.continuous_covariate_keys
        self._mappings = self._find_mappings() if trained is None else trained.mappings
        self.batch_labels = self._mappings.get(keys.batch_key or "", [0])
        self.label_keys = self._mappings.get(keys.labels_key or "", [0])
        has_unlabeled = self._labels_key is not None and self._unlabeled in self.label_keys
        self._unlabeled_code = self.label_keys.index(self._unlabeled) if has_unlabeled else -1
        self._columns = self._coded_columns()
        if trained is not None:
            self._findings += self._missing_labels(self._shared)
        self._proteins = self._find_proteins(trained)
        if self._proteins is not None:
            self._shared["modalities"] = {self._proteins.modality: self._proteins.names}
            self._findings += self._proteins.not_counts()
        self._shared["obs"] = [*self._columns.values(), *self._continuous, *filter(None, [self._size_factor_key])]
        self._open_streams(streams, self._stream_options({}))

        everything = InnerDataset(self._address, self._dataset, **{**self._shared, **_WHOLE, "allow": CODES})
        self._genes = everything.genes
        for name, own in reversed(streams.items()):  # An error of train's own would hide the overlaps.
            if own is not None:
                self._check_stream(self.streams[name], own, self._overlap(name))
        if streams["train"] is None:
            self.inference_dataloader()  # That is all that the module is for, so it is refused now.
        if text := [name for name in self._continuous if name in everything.categories]:
            raise Error(f"{some(text)} holds labels, not numbers; pass it in categorical_covariate_keys")
        self._shared["sources"] = internals(everything).sources.saved()  # For the streams that are made later.
        self.n_obs = everything.n_cells
        self.n_vars = len(everything.genes)
        self.n_train, self.n_val = (self.streams[x].n_cells if x in self.streams else 0 for x in ("train", "val"))
        self.n_batch = len(self.batch_labels)
        self.n_labels = len(self.label_keys)
        self.n_samples = 1
        if self._unlabeled_code >= 0:
            self.n_labels -= 1  # `load` sizes scANVI's classifier by this.
        self.n_continuous_cov = len(self._continuous)
        self.n_cats_per_cov = [len(self._mappings[name]) for name in self._categorical] or None
        layer = self._shared.get("layer", "X")
        self.registry = registry_of(
            keys, self._mappings, self._proteins, self.n_obs, self._genes, layer, self._size_factor_key
        )

    def _take_matrix_of(self, trained: TrainedSetup, given: Options) -> None:
        """Other data may keep its counts in another layer, so a given one holds."""
        layer = given.get("layer", trained.layer)
        self._shared.update(genes=trained.genes, layer=layer)
        self._findings += trained.other_genes(given.get("genes"))
        if layer != trained.layer and self._has_other_counts_in(trained.layer):
            cause = f"layer={layer!r}, but the model was trained on {trained.layer!r}, which holds other counts here"
            self._findings.append(Finding("unlike_model", cause, "leave layer out"))
        if (key := trained.size_factor_key) is None or self._has_column(key):
            self._size_factor_key = key
        else:
            cause = f"the data has no {key!r}, the model's size_factor_key, so the model can only encode"
            self._findings.append(Finding("missing_labels", cause, "to decode too, add that column with obs_file"))

    def _has_other_counts_in(self, layer: str) -> bool:
        def first_cells(options: Options) -> RemoteDataset:
            return self._inner_stream(options, batch_size=_COMPARED_CELLS, genes=options["genes"], unknown_genes="zero")

        try:
            other = first_cells({**self._shared, "layer": layer})
        except Error:  # The data has no such layer.
            return False
        if any(unfit_values(internals(other).scales, "scvi-tools")):
            return False
        return bool((other.batch_at(0, 0)["X"] != first_cells(self._shared).batch_at(0, 0)["X"]).nnz)

    def _has_column(self, name: str) -> bool:
        return name in column_names(self._client(), self._dataset, self._shared.get("sources"))

    def _client(self) -> Client:
        return Client(connection_of(self._address))

    def _return_to_sources(self, state_dict: Mapping[str, Any]) -> None:
        """The codes and the registry follow from the sources, so they are found again too."""
        keys, registry, streams, shared = self._setup
        earlier = self._earlier_sources(state_dict)
        whole = self._earlier_whole(earlier, state_dict["train"])
        if whole is None:
            super()._return_to_sources(state_dict)
            return
        streams = dict(streams)
        for name, sources in earlier.items():
            if sources is not None and "sources" in streams[name]:
                streams[name] = {**streams[name], "sources": sources.saved()}
        self._shared = {**shared, "sources": whole.saved()}
        vars(self).pop("labels_", None)
        self._set_up(keys, registry, streams, shared)

    def _earlier_whole(self, earlier: Mapping[str, KeptSources | None], state: Options) -> KeptSources | None:
        """The sources that the module itself had, or None if those that it has will do. `state` is that of train."""
        _, _, streams, shared = self._setup
        if (train := earlier.get("train")) is None:
            return None
        if train.selected or "sources" not in streams["train"]:
            return train.selecting(given_sources(shared.get("sources")).selected)
        # The checkpoint has only each stream's listed sources. If these together give other codes, it is refused.
        options = {**self._shared, "sources": train.saved()}
        then = self._inner_stream(options, batch_size=1, genes=options.get("genes"), unknown_genes="zero")
        if then.genes == self._genes and state.get("labels") == self.streams["train"].state_dict().get("labels"):
            return None
        return KeptSources(sorted({name for sources in earlier.values() if sources for name in sources.ids}))

    @property
    def _conditions(self) -> list[str]:
        """The coded columns that the model is conditioned on. Every cell needs a known value in each."""
        return [name for name in (self._batch_key, *self._categorical) if name is not None]

    @property
    def _fate(self) -> str:
        """What becomes of a cell with no label that the model knows. Its code may be -1, but never a real label's."""
        if self._unlabeled is None:
            return "get no label, which only a model that decodes by label needs"
        return f"count as {self._unlabeled!r}"

    def _coded_columns(self) -> dict[str, Labels]:
        columns = {name: Labels(name, self._mappings[name], unknown=-1) for name in self._conditions}
        if (name := self._labels_key) is None or (name in columns and self._unlabeled is None):
            return columns
        vocab = {label: code for code, label in enumerate(self.label_keys)}
        if self._unlabeled is not None:
            vocab[self._unlabeled] = self._unlabeled_code
        if self._labels_optional and name not in columns:
            if not self._has_column(name):
                self._findings.append(Finding("missing_labels", f"the data has no {name!r}, so its cells {self._fate}"))
                return columns
            labels = self._codes(name, self._shared)[0]
            if set(map(spelling, labels)).isdisjoint(map(spelling, vocab)):
                self._findings.append(Finding("new_labels", f"{_news(name, labels)}, so all cells {self._fate}"))
                return columns
        return {**columns, name: Labels(name, vocab, missing=self._unlabeled_code, unknown=self._unlabeled_code)}

    def _label_of(self, codes: Any) -> Any:
        return np.array([*self.label_keys, self._unlabeled], object)[codes]

    def _stream_options(self, own: Options) -> dict[str, Any]:
        """totalVI can leave a protein out of a batch's loss, so panels are judged here, and not by the server."""
        return overridden(overridden(self._shared, own), {"allow": [] if self._proteins is None else [_UNMEASURED]})

    def _inner_stream(self, selection: Options, **options: Any) -> RemoteDataset:
        """The selected cells in stored order. Findings are left to the streams that a model is fed."""
        chosen = {name: selection[name] for name in (*SELECTION, "layer") if name in selection}
        given = {**chosen, **_WHOLE, "layout": "scipy", "allow": CODES, **options}
        return InnerDataset(self._address, self._dataset, **given)

    def _check_stream(self, stream: RemoteDataset, own: Options, more: Iterable[Finding] = ()) -> None:
        """`own` is what the stream overrides, with which it may select cells that the shared options do not."""
        if stream.genes != self._genes:
            raise Error("a stream has genes of its own, but a model has one list; give genes= to the module alone")
        options = overridden(self._shared, own)
        found = [*self._findings, *self._new_labels(stream), *self._unfit_values(stream), *more]
        if any(name in own and self._shared.get(name) is not None for name in SELECTION):
            found += self._missing_labels(options)
        if self._proteins is not None and self._lacking(options, self._proteins.names):
            ids, sources = self._codes(SOURCE, options)
            key = self._batch_key
            batches = np.zeros_like(sources) if key is None else self._codes(self._columns[key], options)[1]
            found += short_panels(self._proteins, batches, sources, ids, partial(self._lacking, options))
        # The stream allows short panels only so that they are judged here.
        check.judge(found, set(internals(stream).allowed) - {_UNMEASURED}, internals(stream).name)

    def _unfit_values(self, stream: RemoteDataset) -> Iterator[Finding]:
        model = "totalVI" if self._proteins is not None else "scVI" if self._unlabeled is None else "scANVI"
        layer = internals(stream).options["layer"]
        usual = self._shared.get("layer", "X")
        yield from unfit_values(internals(stream).scales, model)
        steps = internals(stream).options["preprocess"]
        if scaling := [type(step).__name__ for step in steps if isinstance(step, Normalize | Log1p)]:
            yield Finding("not_counts", f"{model} needs counts, and preprocess has {some(scaling)}", "leave that out")
        if layer != usual:
            cause = f"a stream has layer={layer!r}, but the module and its registry have {usual!r}"
            yield Finding("unlike_model", cause, "give layer= to the module alone")

    def _lacking(self, options: Options, names: list[str]) -> set[str]:
        """The selected sources whose panel lacks any of these proteins, unless zeros are meant."""
        assert self._proteins is not None
        if options.get("unknown_genes") == "zero":
            return set()
        allow = [*(set(CODES) - {_UNMEASURED}), *options["allow"]]
        modalities = {self._proteins.modality: names}
        try:
            self._inner_stream(options, batch_size=1, genes=self._genes[:1], modalities=modalities, allow=allow)
        except Refused as refused:
            return {source for finding in refused.findings for source in finding.sources}
        return set()

    def _missing_labels(self, selection: Options) -> Iterator[Finding]:
        for name in self._columns:
            if (name in self._conditions or self._unlabeled is None) and (self._codes(name, selection)[1] < 0).any():
                if name in self._conditions:
                    raise _missing(name)
                yield Finding("missing_labels", f"some cells have no {name!r}, so they {self._fate}")

    def _new_labels(self, stream: RemoteDataset) -> Iterator[Finding]:
        for name, labels in internals(stream).unknown_labels.items():
            news = _news(name, labels)
            if name in self._conditions or not self._labels_optional:
                raise Error(f"{news}; leave those cells out with where=, or train a model that has them")
            yield Finding("new_labels", f"{news}, so those cells {self._fate}")

    def _codes(self, column: Any, selection: Options) -> tuple[list[Any], Array]:
        """A column's labels, and its codes over the cells that these options select."""
        if not needs_matrix(selection.get("where")):
            selection = {**selection, "layer": None}
        stream = self._inner_stream(selection, batch_size=1 << 20, obs=[column])
        name = getattr(column, "column", column)
        batches = list(stream)
        values = np.concatenate([batch["obs"][name] for batch in batches])
        if name in stream.categories:
            return stream.categories[name], values
        missing = values != values
        if "obs_missing" in batches[0]:
            missing = np.concatenate([batch["obs_missing"][name] for batch in batches])
        labels = np.unique(values[~missing])
        return labels.tolist(), np.where(missing, -1, np.searchsorted(labels, values))

    def _find_mappings(self) -> dict[str, list[Any]]:
        """The labels that occur. scANVI counts the unlabelled category only if a cell has it, and wants it last."""
        mappings = {}
        for name in filter(None, dict.fromkeys((self._batch_key, self._labels_key, *self._categorical))):
            labels, codes = self._codes(name, self._shared)
            found = [labels[code] if code >= 0 else None for code in np.flatnonzero(np.bincount(codes + 1)) - 1]
            unlabeled = self._unlabeled if name == self._labels_key else None
            if None in found and unlabeled is None:
                raise _missing(name, "pass unlabeled_category, or " if name == self._labels_key else "")
            known = [label for label in found if label not in (None, unlabeled)]
            mappings[name] = [*known, unlabeled] if len(known) < len(found) else known
        return mappings

    def _find_proteins(self, trained: TrainedSetup | None) -> Proteins | None:
        if trained is not None and trained.proteins is not None:
            return trained.proteins._replace(modality=self._modality or trained.proteins.modality)
        if self._modality is None:
            return None
        if trained is not None:
            raise Error("the registry's model has no proteins; leave proteins out")
        if self._labels_key is not None:
            raise Error("totalVI takes no labels; leave labels_key out")
        stream = self._protein_stream({self._modality: None}, self._shared, obs=list(self._columns.values()))
        return survey(stream, self._modality, self._batch_key, self.batch_labels)

    def _protein_stream(self, modalities: Options, selection: Options, **options: Any) -> RemoteDataset:
        """It has one gene, so that little of X is sent."""
        layer = selection.get("layer", "X")
        var = self._client().var(self._dataset, sources=selection.get("sources"), layer=layer, allow=CODES)
        gene = {"genes": [var["feed_gene"][0].as_py()], "unknown_genes": "zero"}
        return self._inner_stream(selection, batch_size=_PROTEIN_BATCH, modalities=modalities, **gene, **options)

    def read(self, **selection: Any) -> Any:
        """`client.read` with this module's genes, layer and proteins.

        `sources`, `where`, `rows` and `split` override its own, and `allow` adds to its own. Rows are numbered as in
        the module's batches, whatever has been added to the dataset since.
        """
        if unknown := [name for name in selection if name not in (*SELECTION, "allow")]:
            raise Error(f"read takes no {some(unknown)}; choose cells with sources, where, rows or split")
        options = overridden(self._shared, selection)
        stream = self._protein_stream(options.get("modalities", {}), options, obs=[SOURCE])
        parts = list(stream)
        options["sources"] = internals(stream).sources.saved()  # Only among these do its rows name the same cells.
        cells = self._client().read(
            self._dataset,
            sources=options["sources"],
            where=options.get("where"),  # It may be what answers a finding.
            rows=np.concatenate([part["index"] for part in parts]),
            genes=self._genes,
            layer=options.get("layer", "X"),
            allow=options["allow"],
        )
        if self._proteins is not None:
            proteins, batches = add_proteins(cells, self._proteins, parts, self._batch_key)
            sources = np.concatenate([part["obs"][SOURCE] for part in parts])
            ids = stream.categories[SOURCE]
            found = short_panels(proteins, batches, sources, ids, partial(self._lacking, options))
            check.judge(found, dataset=internals(stream).name)
        return cells

    @cached_property
    def labels_(self) -> Array:
        """Each cell's label, which scANVI reads when it is built."""
        if self._labels_key is None:
            return np.zeros(self.n_obs, np.int64)
        if self._labels_key not in self._columns:
            return self._label_of(np.full(self.n_obs, self._unlabeled_code))
        return self._label_of(self._codes(self._columns[self._labels_key], self._shared)[1])

    def _tensors(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        obs = batch["obs"]
        index = batch["index"][:, None]

        def stacked(names: Sequence[str | None], kind: Any) -> Any:
            return torch.stack([obs[name].to(kind) for name in names], 1) if names and None not in names else None

        labels_key = self._labels_key if self._labels_key in self._columns else None
        codes = [stacked([key], torch.int64) for key in (self._batch_key, labels_key)]
        continuous = stacked(self._continuous, torch.float32)
        masks = batch.get("obs_missing", {}).values()
        if continuous is not None and (continuous.isnan().any() or any(mask.any() for mask in masks)):
            raise Error(f"some cells have no value in {some(self._continuous)}; leave them out with where=")
        batches = torch.zeros_like(index) if codes[0] is None else codes[0]
        return {
            "X": batch["X"].to_dense(),
            **({} if self._proteins is None else {"proteins": self._proteins.counts(batch, batches)}),
            "batch": batches,
            "labels": torch.full_like(index, self._unlabeled_code if self._labels_key else 0)
            if codes[1] is None
            else codes[1],
            "extra_categorical_covs": stacked(self._categorical, torch.int64),
            "extra_continuous_covs": continuous,
            "ind_x": index,
            **({"size_factor": stacked([self._size_factor_key], torch.float32)} if self._size_factor_key else {}),
        }

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Makes X dense on the device. scANVI also gets the labelled cells, on which alone its classifier trains."""
        tensors = self._tensors(batch)
        if self.trainer is None or not isinstance(self.trainer.lightning_module, scvi.train.SemiSupervisedTrainingPlan):
            return tensors
        known = tensors["labels"][:, 0] != self._unlabeled_code
        labelled = {name: None if values is None else values[known] for name, values in tensors.items()}
        return tensors, labelled if known.sum() > 1 else None

    def inference_dataloader(self, **options: Any) -> RemoteDataset:
        """Finished batches of all the cells, in stored order, on this rank alone."""
        given = self._stream_options({**_WHOLE, **options})
        stream = RemoteDataset(self._address, self._dataset, **given, transform=self._tensors)
        self._check_stream(stream, options)
        return stream


def _news(name: str, labels: list[Any]) -> str:
    return f"{name!r} has values that the model does not know: {some(labels)}"


def _missing(name: str, other_remedy: str = "") -> Error:
    return Error(f'some cells have no {name!r}; {other_remedy}leave them out with where="attr({name!r}) != None"')
