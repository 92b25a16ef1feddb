"""The last step: NumPy arrays into the layout asked for, on the device asked for; and from any of those to AnnData."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr
from cellfeed._memory import PAGEABLE, BufferPool, Buffers, Cut
from cellfeed_proto.errors import Error, need, one_line, short
from cellfeed_proto.native import Array

_DTYPES = (
    *("stored", "float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "bool"),
)
_WITHOUT_TORCH = ("scipy", "numpy")
DENSE_ONLY = ("mps",)  # Devices, here Apple's GPU, to which torch cannot move a CSR tensor.
_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}  # torch can do next to nothing with these.
_MOST_COPIES = 4  # Batches. A trainer that is further ahead of its device waits, or pinned memory would pile up.

Part = Callable[[int], Any]  # Gives one part of a batch, by the batch's number in its run.


class _CsrParts(NamedTuple):
    """A matrix as plain tensors, to be put together on the device: only non-zeros cross the bus."""

    indptr: Any
    columns: Any
    values: Any
    shape: tuple[int, int]


class Layout:
    """`array` and `matrix` get a run's arrays ready, in the prefetch threads.

    The trainer's thread calls the `Part` that they give, which only wraps a batch's piece, and then `deliver`.
    """

    def __init__(self, layout: str, dtype: Any, device: Any) -> None:
        self.name = check.choice("layout", layout, ("csr", "coo", "dense", *_WITHOUT_TORCH))
        name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        self.dtype = check.choice("dtype", name, _DTYPES)
        self.device: Any = None
        self._pin_on: int | None = None
        if self.name in _WITHOUT_TORCH:
            lacking = ("bfloat16",) if self.name == "numpy" else ("float16", "bfloat16")
            if device is not None or self.dtype in lacking:
                floats = "bfloat16" if self.name == "numpy" else "16-bit floats"
                raise Error(
                    f"layout={layout!r} has no device= and no {floats}; leave them out, or choose a torch layout"
                )
            return
        torch = need("torch", "torch", f"layout={layout!r} ('scipy' and 'numpy' do not)")
        if self.dtype in _WIDER:
            raise Error(f"torch cannot compute with dtype={self.dtype!r}; use {_WIDER[self.dtype]!r}")
        if device is not None:
            try:
                self.device = torch.device(device)
            except (RuntimeError, TypeError) as error:
                raise Error(f"device={short(device)} is wrong ({one_line(error)}); give one such as 'cuda:0'") from None
            if self.device.type in DENSE_ONLY and self.name != "dense":
                raise Error(f"torch has no sparse tensors on device={short(device)}; pass layout='dense'")
            if self.device.type == "cuda" and not torch.cuda.is_available():
                raise Error(f"device={short(device)} but torch finds no CUDA device; leave device out")

    def on_the_host(self) -> "Layout":
        return Layout(self.name, self.dtype, None)

    def resolve(self, stored: str, scaled: bool) -> str:
        """The type that a matrix stored as `stored` comes out in."""
        if self.dtype != "stored":
            return self.dtype
        if scaled:
            return "float64" if stored == "float64" else "float32"
        if self.name == "scipy" and stored == "float16":
            return "float32"
        return stored if self.name in _WITHOUT_TORCH else _WIDER.get(stored, stored)

    def begin(self, in_worker: bool) -> BufferPool:
        """The memory for a pass's batches."""
        if self.device is not None and self.device.type == "cuda":
            import torch

            if in_worker:
                raise Error(
                    "device= is for num_workers=0; with workers, leave it out and move batches yourself. "
                    "To pin them, pass layout='dense' too: before torch 2.5, pin_memory=True fails on sparse tensors"
                )
            self._pin_on = torch.cuda.current_device() if self.device.index is None else self.device.index
            return BufferPool(partial(allocate_pinned, self._pin_on))
        return PAGEABLE

    def array(self, values: Array, cut: Cut, buffers: Buffers, dtype: str | None = None) -> Part:
        if self.name in _WITHOUT_TORCH:
            return buffers.pieces(values, cut)
        import torch

        wrap: Callable[[Array], Any] = torch.from_numpy
        if dtype == "bfloat16":
            values = torch.from_numpy(values).bfloat16().view(torch.int16).numpy()
            wrap = _bfloat16
        elif values.dtype.kind == "u" and values.itemsize == 8:
            wrap = _signed_if_it_fits
        elif values.dtype.kind == "u" and values.itemsize > 1:
            values = values.astype(_WIDER[values.dtype.name])
        if self._pin_on is None:
            piece = buffers.pieces(values, cut)
        else:  # The caller gets only copies on the device, so views will do.
            with torch.cuda.device(self._pin_on):
                piece = cut.views(_pinned(values))
        return lambda number: wrap(piece(number))

    def matrix(self, matrix: Csr, width: int, cells: Cut, buffers: Buffers, dtype: str) -> Part:
        if self.name in ("dense", "numpy") and self.device is None:
            return self.array(matrix.dense(width, buffers), cells, buffers, dtype)
        entries = Cut(matrix.indptr[cells.edges])
        values = self.array(matrix.values, entries, buffers, dtype)
        shapes = [(height, width) for height in np.diff(cells.edges).tolist()]
        if self.name == "coo" and self.device is None:
            coordinates = self.array(*matrix.coordinates(cells, buffers), buffers)
            return lambda number: _coo(coordinates(number), values(number), shapes[number])
        offsets, cut = cells.offsets(matrix.indptr)
        kind = np.int32 if offsets.max() < 2**31 else np.int64
        indptr = self.array(offsets.astype(kind), cut, buffers)
        columns = self.array(matrix.columns.astype(kind, copy=False), entries, buffers)
        join = _scipy if self.name == "scipy" else _csr if self.device is None else _CsrParts
        return lambda number: join(indptr(number), columns(number), values(number), shapes[number])

    def wrapping(self) -> AbstractContextManager[Any]:
        """For calling `Part`s. The batches may be used long after, so they must not take on the caller's mode."""
        if self.name in _WITHOUT_TORCH:
            return nullcontext()
        import torch

        return torch.inference_mode(False)

    def deliver(self, batch: Any, copies: "PendingCopies") -> Any:
        """Queues the copies on the trainer's own stream, so they need no other synchronising."""
        if self.device is None:
            return batch
        import torch

        try:
            return self._arrive(batch)
        finally:
            if self._pin_on is not None:
                copies.add(torch.cuda.current_stream(self.device).record_event(), batch)

    def _arrive(self, item: Any) -> Any:
        """A step of the caller's own may have put anything in the batch."""
        if isinstance(item, dict):
            return {name: self._arrive(value) for name, value in item.items()}
        if type(item) is tuple or (type(item) is list and item and not isinstance(item[0], str)):
            return type(item)(map(self._arrive, item))
        if not isinstance(item, _CsrParts):
            return item.to(self.device, non_blocking=self._pin_on is not None) if hasattr(item, "to") else item
        import torch

        indptr, columns, values = map(self._arrive, item[:3])
        shape = item.shape
        if self.name == "csr":
            return _csr(indptr, columns, values, shape)
        # With the size given, this does not wait for the device.
        rows = torch.repeat_interleave(indptr.diff().long(), output_size=len(values))
        if self.name == "coo":
            return _coo(torch.stack((rows, columns.long())), values, shape)
        return values.new_zeros(shape).index_put_((rows, columns.long()), values)


def _pinned(values: Array) -> Array:
    """No copy, if it came from the pool. It goes by way of integers, since torch before 2.3 has no uint64."""
    import torch

    return torch.from_numpy(values.view(f"i{values.itemsize}")).pin_memory().numpy().view(values.dtype)


def _bfloat16(bits: Array) -> Any:
    import torch

    return torch.from_numpy(bits).view(torch.bfloat16)


def _signed_if_it_fits(values: Array) -> Any:
    """Judged for each batch, since runs differ from one pass to another."""
    import torch

    return torch.from_numpy(values.view(np.int64) if values.max(initial=0) < 2**63 else values)


def _scipy(indptr: Array, columns: Array, values: Array, shape: tuple[int, int]) -> Any:
    from scipy import sparse

    result = sparse.csr_matrix((values, columns, indptr), shape, copy=False)
    result.has_canonical_format = True
    return result


def _csr(indptr: Any, columns: Any, values: Any, shape: tuple[int, int]) -> Any:
    import torch

    return torch.sparse_csr_tensor(indptr, columns, values, shape, device=values.device, check_invariants=False)


def _coo(coordinates: Any, values: Any, shape: tuple[int, int]) -> Any:
    import torch

    return torch.sparse_coo_tensor(
        coordinates, values, shape, device=values.device, check_invariants=False, is_coalesced=True
    )


def quietly(action: Callable[[], Any]) -> None:
    """torch gives its notices about sparse tensors once, at the first one made."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        action()


def allocate_pinned(device: int, size: int) -> Array:
    import torch

    with torch.cuda.device(device):
        # torch would round up to a power of two in any case.
        return torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8, pin_memory=True).numpy()


class PendingCopies:
    """Keeps each batch's host memory out of the pool until the event after its copies has completed."""

    def __init__(self) -> None:
        self._copies: deque[tuple[Any, Any]] = deque()
        self._owner = os.getpid()

    def add(self, event: Any, source: Any) -> None:
        self._copies.append((event, source))
        while self._copies and (len(self._copies) > _MOST_COPIES or self._copies[0][0].query()):
            self._finish_oldest()

    def finish(self) -> None:
        while self._copies and os.getpid() == self._owner:  # A forked child cannot use CUDA.
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        self._copies[0][0].synchronize()
        self._copies.popleft()


def _plain(value: Any) -> Any:
    """A tensor of any layout, on any device, as a NumPy array or SciPy CSR."""
    from scipy import sparse

    if not hasattr(value, "detach"):
        return value
    layout = str(value.layout)
    value = value.detach().cpu()
    if layout == "torch.strided":
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    value = value if layout == "torch.sparse_csr" else value.to_sparse_csr()
    data = _plain(value.values())
    data = data.astype(np.float32) if data.dtype == np.float16 else data
    return sparse.csr_matrix((data, value.col_indices().numpy(), value.crow_indices().numpy()), tuple(value.shape))


def as_anndata(
    batch: Any, genes: list[str], categories: Mapping[str, list[Any]], features: Mapping[str, list[str]]
) -> Any:
    anndata, pandas = (need(module, "server", "to_anndata") for module in ("anndata", "pandas"))
    if not isinstance(batch, Mapping) or "index" not in batch:
        raise Error("to_anndata needs a batch with its 'index'; pass one that no transform has reshaped")
    obs = {}
    for name, values in batch.get("obs", {}).items():
        values = _plain(values)
        missing = _plain(batch.get("obs_missing", {}).get(name))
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
