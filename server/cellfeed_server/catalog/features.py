"""Which layers, modalities, arrays and features of a source its options serve."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, Error, Unavailable, nearest, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text, text_digest
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.base import GENES, RNA, TENX_TYPES, Layer, Source, SourceTable
from cellfeed_server.sources.findings import Findings

TYPE_COLUMNS = ("feature_types", "feature_type")
_GENOME = "genome"
_ID_COLUMNS = ("gene_ids", "gene_id", "Accession")
_PREFIX = r"^(?P<genome>[^_]+)_"
_ENSEMBL_KIND = r"^(?P<kind>ENS[A-Z]*G)\d{11}"
_ASSEMBLY = re.compile(r"(?i)(hg|mm|rn|grc[a-z])\d+|human$|mouse$")
_MOST_GENOMES = 8
_RECENT = 4


class Genes(NamedTuple):
    """The features that a layer serves. Sources with equal ones share one object."""

    names: pa.Array
    kept: Array | None  # Their stored columns; None for all.
    digest: str
    meet: bool = False  # Whether a gene map left it with repeated names, which are then summed in any dataset.


def apply_options(
    source: Source, spec: SourceSpec, known: dict[str, Genes]
) -> tuple[dict[str, Layer], dict[SourceTable, Genes]]:
    """The layers that are served, and the genes of each one's var."""
    layers, n, spec = dict(source.layers), source.obs.length, _modality_as_type(source, spec)
    if spec.layer is not None:
        if spec.layer not in layers:
            raise DataError(f"it has no layer {spec.layer!r}; {nearest(spec.layer, layers)}")
        layers["X"] = layers[spec.layer]
    for name, array in list(source.obsm.items()):
        if array.shape[0] != n or array.dtype.kind not in "biuf":
            cause = f"obsm {name!r} is left out: it is not {n:,} rows of numbers"
            source.findings.add(Finding("left_out", cause))
            del source.obsm[name]
    genes: dict[SourceTable, Genes] = {}
    for name, (matrix, var) in list(layers.items()):
        if matrix.shape != (n, var.length):
            raise DataError(
                f"its {name} is {matrix.shape[0]:,} by {matrix.shape[1]:,} but it lists {n:,} cells and "
                f"{var.length:,} genes; it is inconsistent, so write it again"
            )
        try:
            genes[var] = genes.get(var) or _genes(var, spec, source.findings, known)
        except Error as error:
            if name != "raw" or "X" not in layers or isinstance(error, Unavailable):
                raise
            cause = f"its raw is left out: {error}"
            source.findings.add(Finding("left_out", cause))
            del layers[name]
    if spec.genome is not None:
        _find_unchosen_genomes(source, spec)
    return layers, genes


def _find_unchosen_genomes(source: Source, spec: SourceSpec) -> None:
    """A layer that names no genome is taken to be of the wanted one, unless the source shows that it has several."""
    tables = {layer.var for layer in source.layers.values()}
    silent = {var for var in tables if not names_genome(var, spec.genome)}
    is_mixed = bool(silent) and any(_has_other_genome(var, spec) for var in tables - silent)
    for name, (_, var) in source.layers.items():
        if var in silent and (is_mixed or _mixes_species(var)):
            cause = f"it has several genomes, and the option genome cannot tell them apart in its {name}"
            remedy = "give that var a column 'genome', or use another layer"
            source.findings.add(Finding("unused_option", cause, remedy, Subject("layer", name)))


def _has_other_genome(var: SourceTable, spec: SourceSpec) -> bool:
    try:
        return bool(of_other_genomes(var, spec).any())
    except DataError:
        return True  # It has only others.


def _genes(var: SourceTable, spec: SourceSpec, findings: Findings, known: dict[str, Genes]) -> Genes:
    key = None if spec.gene_key in (None, "_index") else spec.gene_key
    if key is not None and key not in var.columns:
        raise DataError(f"its var has no column {key!r} for gene_key; {nearest(key, ['_index', *var.columns])}")
    names, kept = as_text(var.read(key, 0, var.length).array), None
    if (left_out := _of_other_types(var, spec, findings) | of_other_genomes(var, spec)).any():
        kept = np.flatnonzero(~left_out)
        names = names.take(kept)
    if names.null_count:
        raise DataError(f"{names.null_count:,} of its genes have no {key or 'name'}; choose a full column as gene_key")
    for genes in list(known.values())[-_RECENT:]:
        # Most sources have the genes of those before them, and comparing is far quicker than hashing.
        if kept is None and genes.kept is None and names.equals(genes.names):
            return genes
    return _shared(names, kept, var, known)


def _shared(names: pa.Array, kept: Array | None, var: SourceTable, known: dict[str, Genes]) -> Genes:
    mark = digest(text_digest(names), "" if kept is None else kept, str(var.length))
    return known.setdefault(mark, Genes(names, kept, mark))


def _type_column(var: SourceTable) -> str | None:
    return next((name for name in TYPE_COLUMNS if name in var.columns), None)


def feature_types(var: SourceTable) -> pa.Array | None:
    column = _type_column(var)
    return None if column is None else as_text(var.read(column, 0, var.length).array)


def _modality_as_type(source: Source, spec: SourceSpec) -> SourceSpec:
    """Outside MuData, the option `modality` chooses a feature type. A matrix with no types counts as RNA."""
    if spec.modality is None or source.main_modality is not None:
        return spec
    if spec.feature_types is not None:
        raise DataError("the options modality and feature_types both choose its X; leave one out")
    if spec.modality.lower() in (RNA, GENES.lower()):
        typed = (feature_types(layer.var) for layer in source.layers.values())
        kinds = {kind for types in typed if types is not None for kind in types.unique().to_pylist()}
        return spec if TENX_TYPES.isdisjoint(kinds) else spec.model_copy(update={"feature_types": [GENES]})
    if not any(_type_column(layer.var) for layer in source.layers.values()):
        raise DataError(f"it has no modality {spec.modality!r}, and only one kind of feature; leave out the option")
    return spec.model_copy(update={"feature_types": [spec.modality]})


def _of_other_types(var: SourceTable, spec: SourceSpec, findings: Findings) -> Array:
    """True for each feature that the option `feature_types`, or its default, leaves out."""
    types = None if spec.feature_types == "all" else feature_types(var)
    if isinstance(spec.feature_types, list) and types is None and spec.feature_types != [GENES]:
        raise DataError("its var has no feature types to choose from; leave out the option feature_types")
    if types is None:
        return np.zeros(var.length, np.bool_)
    present = [str(kind) for kind in types.unique().to_pylist()]
    for kind in spec.feature_types or ():
        if kind not in present:
            raise DataError(f"it has no features of type {kind!r}; {nearest(kind, present)}")
    wanted = spec.feature_types or ([GENES] if GENES in present else present)
    others = [kind for kind in present if kind not in wanted and kind != "None"]
    if others and spec.feature_types is None:
        cause = f"its features of type {some(others)} are left out of X"
        findings.add(Finding("read_as", cause, "ask for them with modalities="))
    return among(types, others)


def of_other_genomes(var: SourceTable, spec: SourceSpec) -> Array:
    """True for each feature that the option `genome` leaves out. Those of no genome, such as antibodies, stay."""
    if spec.genome is None:
        return np.zeros(var.length, np.bool_)
    if _GENOME not in var.columns:
        return _with_other_prefixes(var, spec.genome)
    genomes = as_text(var.read(_GENOME, 0, var.length).array)
    present = [name for name in genomes.unique().to_pylist() if name]
    if spec.genome not in present:
        choices = f"choose from {some(present, 12)}" if present else "it names none, so leave out the option genome"
        raise DataError(f"it has no genome {spec.genome!r}; {choices}")
    return among(genomes, [name for name in present if name != spec.genome])


def _with_other_prefixes(var: SourceTable, genome: str) -> Array:
    """With several genomes, Cell Ranger puts each gene's before its name and its id, as in mm10___Xkr4."""
    is_gene = _is_gene(var)
    if (own := _has_prefix(var, genome)).any():
        return is_gene & ~own
    prefixes = _first_group(_namings(var)[0].filter(is_gene), _PREFIX)
    present = [] if prefixes.null_count else prefixes.unique().to_pylist()
    if len(present) <= _MOST_GENOMES and any(map(_ASSEMBLY.match, present)):
        raise DataError(f"it has no genome {genome!r}; choose from {some(present, 12)}")
    return own


def _is_gene(var: SourceTable) -> Array:
    types = feature_types(var)
    return np.ones(var.length, np.bool_) if types is None else ~among(types, sorted(TENX_TYPES - {GENES}))


def _namings(var: SourceTable) -> list[pa.Array]:
    """The features' names, and their ids if it has them."""
    columns = [None, *(column for column in _ID_COLUMNS if column in var.columns)]
    return [as_text(var.read(column, 0, var.length).array).fill_null("") for column in columns]


def _has_prefix(var: SourceTable, genome: str) -> Array:
    """Seurat turns the underscores into dashes."""
    found = [pc.match_substring_regex(names, f"^{re.escape(genome)}[_-]") for names in _namings(var)]
    return np.logical_or.reduce([one.to_numpy(zero_copy_only=False) for one in found])


def _mixes_species(var: SourceTable) -> bool:
    """Whether it has several kinds of Ensembl id, such as ENSG and ENSMUSG."""
    return any(len(_first_group(names, _ENSEMBL_KIND).unique().drop_null()) > 1 for names in _namings(var))


def _first_group(names: pa.Array, pattern: str) -> pa.Array:
    return pc.struct_field(pc.extract_regex(names, pattern), 0)


def among(values: pa.Array, chosen: list[str]) -> Array:
    return pc.is_in(values, pa.array(chosen, values.type)).to_numpy(zero_copy_only=False)


def names_genome(var: SourceTable, genome: str | None) -> bool:
    return _GENOME in var.columns or (genome is not None and bool(_has_prefix(var, genome).any()))


def typed_features(var: SourceTable, served: Genes, spec: SourceSpec, known: dict[str, Genes]) -> dict[str, Genes]:
    """The features of each 10x type in X's var. `served` are X's own."""
    types = feature_types(var)
    kinds = [] if types is None else types.unique().drop_null().to_pylist()
    if types is None or TENX_TYPES.isdisjoint(kinds):
        return {}
    if len(kinds) == 1 and not types.null_count:
        return {kinds[0]: served}
    wanted = ~of_other_genomes(var, spec)
    chosen = {kind: np.flatnonzero(among(types, [kind]) & wanted) for kind in kinds}
    return {kind: named_features(var, kept, spec, known) for kind, kept in chosen.items() if len(kept)}


def named_features(var: SourceTable, kept: Array | None, spec: SourceSpec, known: dict[str, Genes]) -> Genes:
    """Named by `gene_key` where that has a value for each of them. Antibodies often have no gene id."""

    def read(column: str | None) -> pa.Array:
        names = as_text(var.read(column, 0, var.length).array)
        return names if kept is None else names.take(kept)

    names = read(spec.gene_key if spec.gene_key in var.columns else None)
    names = read(None).fill_null("") if names.null_count else names
    return _shared(names, kept, var, known)
