"""The proteins that totalVI is fed, and which batches of cells lack them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cellfeed._dataset import RemoteDataset
from cellfeed_proto.errors import Error, need, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array

pd = need("pandas", "scvi", "ScviDataModule")

SOURCE = "feed_source"
_SAMPLED = 100  # Cells of each batch, as many as totalVI draws for its background prior.


class Proteins(NamedTuple):
    """totalVI knows of missing proteins by batch alone, and leaves them out of its loss."""

    modality: str
    names: list[str]
    measured: Array  # bool, [batches, proteins]
    sample: Any = None  # Some cells' counts, indexed by the code of their batch.

    def not_counts(self) -> Iterator[Finding]:
        if self.sample is not None and (self.sample < 0).any(axis=None):
            cause = f"totalVI needs counts, and modality {self.modality!r} holds negative values"
            yield Finding("not_counts", cause, "serve files that have the proteins' counts")

    def state(self) -> dict[str, Any]:
        """As scvi-tools keeps it in a registry."""
        mask = {str(code): row for code, row in enumerate(self.measured)}
        return {"column_names": self.names, **({} if self.measured.all() else {"protein_batch_mask": mask})}

    def counts(self, batch: Mapping[str, Any], codes: Any) -> Any:
        expected = codes.new_tensor(self.measured.any(1)).bool()[codes[:, 0]]
        if (expected & ~batch["present"][self.modality]).any():
            raise _mixed(self.modality, "a batch in which the model expects them")
        return batch["modalities"][self.modality].to_dense()


def short_panels(
    proteins: Proteins, batches: Array, sources: Array, ids: list[str], lacking: Callable[[list[str]], set[str]]
) -> Iterator[Finding]:
    """Sources whose panel lacks a protein that their batch has measured. A count of zero would not prove that.

    `batches` and `sources` are each cell's codes. `lacking` gives the sources that lack any of some proteins.
    """
    of_source, of_batch = np.divmod(np.unique(sources * len(proteins.measured) + batches), len(proteins.measured))
    expected = np.zeros((len(ids), len(proteins.names)), bool)
    np.logical_or.at(expected, of_source, proteins.measured[of_batch])
    for panel in np.unique(expected[expected.any(1)], axis=0):
        members = {ids[code] for code in np.flatnonzero((expected == panel).all(1))}
        if short := members & lacking(np.array(proteins.names)[panel].tolist()):
            cause = "the panel lacks proteins that the cells' batch has measured, and totalVI would take them for zeros"
            remedy = f"leave those cells out with where=, or train with batch_key={SOURCE!r}"
            yield Finding("unmeasured_features", cause, remedy, sources=tuple(sorted(short)))


def survey(stream: RemoteDataset, modality: str, batch_key: str | None, batches: list[Any]) -> Proteins:
    """One pass over the proteins. As in scvi-tools, a batch has measured those that it has any count of."""
    names = stream.features[modality]
    random = np.random.default_rng(0)
    totals = pd.DataFrame()
    presence = set()
    sample = None
    for batch in stream:
        codes = batch["obs"][batch_key] if batch_key else np.zeros(len(batch["index"]), np.int64)
        counts = pd.DataFrame(_finite(batch["modalities"][modality].toarray(), modality, names), index=codes)
        sums = counts.groupby(codes).sum()
        totals = sums if totals.empty else totals.add(sums, fill_value=0)
        presence |= {(code, has) for has in (0, 1) for code in np.unique(codes[batch["present"][modality] == has])}
        drawn = pd.concat([sample, counts.assign(draw=random.random(len(codes)))])
        sample = drawn.sort_values("draw").groupby(level=0).head(_SAMPLED)
    if mixed := [label for code, label in enumerate(batches) if {(code, 0), (code, 1)} <= presence]:
        raise _mixed(modality, _batches_named(batch_key, mixed))
    measured = (totals.sort_index() != 0).to_numpy()
    if sample is None or not measured.any():
        raise Error(f"no selected cell has a count of {modality!r}; select some that do, or leave proteins out")
    return Proteins(modality, names, measured, sample.drop(columns="draw"))


def add_proteins(cells: Any, proteins: Proteins, parts: list[Any], batch_key: str | None) -> tuple[Proteins, Array]:
    """Puts the counts of `parts`, the same cells as streamed batches, in obsm.

    Returns what scvi-tools will take these cells' batches to have measured, and each cell's batch.
    """
    labels = cells.obs[batch_key].to_numpy() if batch_key else np.zeros(cells.n_obs)
    present = pd.Series(np.concatenate([part["present"][proteins.modality] for part in parts]))
    kinds = present.groupby(labels).nunique()
    if (kinds > 1).any():
        raise _mixed(proteins.modality, _batches_named(batch_key, kinds.index[kinds > 1].tolist()))
    counts = np.concatenate([part["modalities"][proteins.modality].toarray() for part in parts])
    _finite(counts, proteins.modality, proteins.names)
    table = cells.obsm[proteins.modality] = pd.DataFrame(counts, cells.obs_names, proteins.names)
    batches = pd.factorize(labels, use_na_sentinel=False)[0]
    return proteins._replace(measured=(table.groupby(batches).sum() != 0).to_numpy()), batches


def _finite(counts: Array, modality: str, names: list[str]) -> Array:
    if wrong := [names[place] for place in np.flatnonzero(~np.isfinite(counts).all(0)).tolist()]:
        raise Error(
            f"modality {modality!r} holds NaN or infinity for {some(wrong)}, and totalVI needs counts; store 0 where a "
            "protein was not measured, or leave those cells out with where="
        )
    return counts


def _batches_named(batch_key: str | None, labels: list[Any]) -> str:
    return f"the same {batch_key!r} as cells that have them: {some(labels)}" if batch_key else "the only batch"


def _mixed(modality: str, place: str) -> Error:
    return Error(
        f"cells that lack {modality!r} are in {place}. totalVI would take them for zeros; leave them out with "
        f"where=, or train with a batch_key that keeps them apart, such as {SOURCE!r}"
    )
