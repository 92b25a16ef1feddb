"""A batch as AnnData."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cellfeed_proto.errors import Error, need


def _plain(value: Any) -> Any:
    """A tensor of any layout, on any device, as a NumPy array or SciPy CSR."""
    from scipy import sparse

    if not hasattr(value, "detach"):
        return value
    value, layout = value.detach().cpu(), str(value.layout)
    if layout == "torch.strided":
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    value = value if layout == "torch.sparse_csr" else value.to_sparse_csr()
    data = _plain(value.values())
    data = data.astype(np.float32) if data.dtype == np.float16 else data
    return sparse.csr_matrix((data, value.col_indices().numpy(), value.crow_indices().numpy()), tuple(value.shape))


def convert(
    batch: Any, genes: list[str], categories: Mapping[str, list[Any]], features: Mapping[str, list[str]]
) -> Any:
    anndata, pandas = (need(module, "server", "to_anndata") for module in ("anndata", "pandas"))
    if not isinstance(batch, Mapping) or "index" not in batch:
        raise Error("to_anndata needs a batch with its 'index'; pass one that no transform has reshaped")
    obs = {}
    for name, values in batch.get("obs", {}).items():
        values, missing = _plain(values), _plain(batch.get("obs_missing", {}).get(name))
        if name in categories:
            labels = categories[name]
            real = np.array([label is not None for label in labels] + [False])
            codes = np.where(real, np.cumsum(real) - 1, -1)[
                np.where((values >= 0) & (values < len(labels)), values, -1)
            ]
            values = pandas.Categorical.from_codes(codes, [label for label in labels if label is not None])
        elif missing is not None:
            values = pandas.array(values, "string" if isinstance(values, list) else None)
            values[missing] = None
        obs[name] = values
    names = obs.pop("feed_name") if "feed_name" in obs else _plain(batch["index"]).astype(str)
    encoded = {key: batch[key] for key in ("gene_ids", "values", "mask", "one_hot") if key in batch}
    obs |= {f"has_{name}": _plain(present) for name, present in batch.get("present", {}).items()}
    modalities = batch.get("modalities", {})
    return anndata.AnnData(
        _plain(batch.get("X")),
        obs=pandas.DataFrame(obs, index=pandas.Index(names, dtype=object)),
        var=pandas.DataFrame(index=pandas.Index(genes, dtype=object)),
        layers={name: _plain(value) for name, value in batch.get("layers", {}).items()},
        obsm={name: _plain(value) for name, value in {**batch.get("obsm", {}), **modalities, **encoded}.items()},
        uns={"features": {name: features[name] for name in modalities}} if modalities else None,
    )
