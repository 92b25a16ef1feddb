"""Which layers, arrays and features of a source its options serve."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, Error, Unavailable, nearest, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import PARQUET_OPTIONS, SourceSpec
from cellfeed_server.config.urls import in_bucket, is_s3
from cellfeed_server.dataset.text import as_text, text_digest
from cellfeed_server.sources.base import RNA, Layer, Source, SourceTable
from cellfeed_server.sources.findings import Findings

GENES = "Gene Expression"
# A column of types that has none of these is not 10x's: CELLxGENE keeps biotypes under the same name.
TENX_TYPES = {GENES, "Antibody Capture", "Antigen Capture", "CRISPR Guide Capture", "Multiplexing Capture", "Peaks"}
_GENOME = "genome"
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
    if spec.genome is not None and any(_GENOME in var.columns for var in genes):
        for name in (name for name, layer in layers.items() if _GENOME not in layer.var.columns):
            cause = f"the option genome does not apply to its {name}, whose var has no column {_GENOME!r}"
            remedy = "use another layer, or choose its genes with genes="
            source.findings.add(Finding("unused_option", cause, remedy, Subject("layer", name)))
    return layers, genes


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
    mark = digest(text_digest(names), "" if kept is None else kept, str(var.length))
    return known.setdefault(mark, Genes(names, kept, mark))


def _type_column(var: SourceTable) -> str | None:
    return next((name for name in ("feature_types", "feature_type") if name in var.columns), None)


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
    if spec.genome is None or _GENOME not in var.columns:
        return np.zeros(var.length, np.bool_)
    genomes = as_text(var.read(_GENOME, 0, var.length).array)
    present = [name for name in genomes.unique().to_pylist() if name]
    if spec.genome not in present:
        choices = f"choose from {some(present, 12)}" if present else "it names none, so leave out the option genome"
        raise DataError(f"it has no genome {spec.genome!r}; {choices}")
    return among(genomes, [name for name in present if name != spec.genome])


def among(values: pa.Array, chosen: list[str]) -> Array:
    return pc.is_in(values, pa.array(chosen, values.type)).to_numpy(zero_copy_only=False)


def unused_options(spec: SourceSpec, source: Source, tables: list[SourceTable]) -> frozenset[str]:
    """`tables` are the vars of the layers that are served."""
    kind = source.format
    typed_features, tiled = any(map(_type_column, tables)), kind in ("soma", "tiledb", "cellarr")
    applies = {
        "gene_key": bool(tables),
        # Before features had types, 10x files kept a matrix for each genome.
        "genome": any(_GENOME in var.columns for var in tables) or (kind == "10x" and not typed_features),
        **dict.fromkeys(PARQUET_OPTIONS, kind == "parquet"),
        "measurement": kind == "soma",
        "attribute": kind in ("tiledb", "cellarr"),
        **dict.fromkeys(("timestamp", "tiledb_config"), tiled),
        **dict.fromkeys(("s3_endpoint", "s3_region"), is_s3(spec.path)),
        **dict.fromkeys(("s3_anonymous", "requester_pays"), in_bucket(spec.path)),
    }
    unused = [name for name, applied in applies.items() if getattr(spec, name) and not applied]
    return frozenset(unused + [f"numeric {name!r}" for name in spec.numeric if name not in source.obs.columns])
