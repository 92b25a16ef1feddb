"""A function's results for every selected cell, as a folder of Parquet files.

Ranks never talk to each other. Rank r of w writes those of the parts r, r + w and so on that are not there yet.
"""

import os
import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed._dataset import RemoteDataset
from cellfeed._internals import Internals, internals
from cellfeed._model import PredictingModel
from cellfeed._query import needs_matrix
from cellfeed._results import ResultFolder, Results
from cellfeed._terminal import progress
from cellfeed._transport.calls import fetch, prepare
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import CODES
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.results import INDEX, NAME, SOURCE, Manifest
from cellfeed_proto.v1 import feed_pb2 as pb

_FEWEST_PARTS = 16  # This and the next hold where the bounds below allow. A killed rank loses its latest part.
_PARTS_A_RANK = 4
_FEWEST_PART_CELLS = 4_096
_MOST_PART_CELLS = 65_536
_BATCH_SIZE = 512  # For a dataset that has none.


def predict(dataset: RemoteDataset, function: Callable[[Any], Mapping[str, Any]], path: str | os.PathLike[str]) -> bool:
    """Runs `function(batch)` once over each selected cell, in stored order, and writes the results to a folder.

    The function returns a dict of tensors, arrays or lists, each with a row for each cell. It runs without gradients.
    `pandas.read_parquet(path)` opens the finished folder, and a server takes it as an `obs_file`.

    Call it on every rank, with one shared `path`. Called again, on any number of ranks, it does only what is missing.
    It does not wait for other ranks, and returns whether the folder is finished. Give each model a path of its own:
    a retrained torch model that the function refers to is refused, but other changes to the function go unseen.
    """
    if not isinstance(dataset, RemoteDataset):
        raise Error(f"dataset={short(dataset)} is wrong; give a RemoteDataset, with no DataLoader around it")
    if not callable(function):
        raise Error(f"function={short(function)} cannot be called; give a function of the batch")
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise Error(f"path={short(path)} is wrong; give a folder on a file system that all ranks share")
    inner = internals(dataset)
    rank, world, _ = inner.position.rank()
    batch_size = inner.options["batch_size"] or _BATCH_SIZE
    query = _cells_query(inner)
    model = PredictingModel(function, partial(_results_of_rows, inner, function), world)
    folder = ResultFolder(Path(path).expanduser(), _planned(dataset, query, batch_size), model)
    if not (missing := folder.missing()) and rank == 0:
        print(f"cellfeed: {path} is finished already. For another model, give another path", file=sys.stderr)
    _run(inner, query, function, folder, [part for part in missing if part % world == rank], batch_size)
    return folder.finish()


def _cells_query(inner: Internals) -> pb.Query:
    """For the cells alone, which controls may narrow. The dataset has been judged already."""
    whole = inner.query()
    uses_matrix = any(map(needs_matrix, (whole.selection.where, whole.selection.split, whole.order.grouped)))
    layer = whole.layer if whole.HasField("layer") and uses_matrix else None
    allow = {*CODES} - {"unfiltered_controls"} | {*whole.allow}  # That one changes which cells are controls.
    query = pb.Query(dataset=whole.dataset, layer=layer, selection=whole.selection, allow=sorted(allow))
    query.order.CopyFrom(
        whole.order if whole.order.grouped.HasField("controls") else pb.Order(listed=pb.Order.Listed())
    )
    inner.sources.pin(query)
    return query


def _planned(dataset: RemoteDataset, query: pb.Query, batch_size: int) -> Manifest:
    """With no columns and no model, as those are known only from the first results."""
    inner = internals(dataset)
    prepared = prepare(inner.connection, query)
    parts = max(_FEWEST_PARTS, _PARTS_A_RANK * inner.position.rank()[1])
    cells = min(max(prepared.selected_cells // parts, _FEWEST_PART_CELLS), _MOST_PART_CELLS)
    spans = np.reshape(prepared.source_rows, (-1, 2)).tolist()
    marks = np.frombuffer(prepared.source_marks, np.uint8).reshape(len(spans), -1)
    return Manifest(
        run=secrets.token_hex(12),
        n_cells=prepared.selected_cells,
        part_cells=-(-cells // batch_size) * batch_size,
        columns={},
        model=None,
        selection=prepared.digests["selection"],
        inputs=digest(inner.fields_digest, prepared.digests["sampling"]),
        source_marks={name: marks[place].tobytes().hex() for place, name in enumerate(prepared.sources)},
        source_rows={name: span for name, span in zip(prepared.sources, spans, strict=True) if span[0] < span[1]},
        sources=inner.sources.saved(),
        provenance=dataset.provenance(),
    )


def _run(
    inner: Internals, query: pb.Query, function: Callable[[Any], Any], folder: ResultFolder, parts: list[int], size: int
) -> None:
    """A part's batches are counted from its first cell, so they are the same on any number of ranks."""
    manifest = folder.manifest
    total = sum(map(manifest.cells_in, parts))
    done = 0
    asked: deque[pa.Table] = deque()  # The ids of the parts whose rows have been asked for.

    def lists() -> Iterator[Array]:
        for ids in _ids(inner, query, manifest, parts):
            asked.append(ids)
            yield from np.split(ids[INDEX].to_numpy(), range(size, len(ids), size))

    def results() -> Iterator[Results]:
        nonlocal done
        for part in parts:
            for start in range(0, manifest.cells_in(part), size):
                cells = min(size, manifest.cells_in(part) - start)
                values = _results(function, next(batches), cells)
                ids = asked[0] if start + cells < len(asked[0]) else asked.popleft()
                yield Results(part, ids, start, values)
                advance(done := done + cells, total)

    is_first_rank = inner.position.rank()[0] == 0
    with closing(inner.batches_of(lists())) as batches, progress("predicting", hidden=not is_first_rank) as advance:
        folder.write(results())


def _ids(inner: Internals, query: pb.Query, manifest: Manifest, parts: list[int]) -> Iterator[pa.Table]:
    """Of each part's cells. The next are fetched meanwhile."""

    def of(part: int) -> pa.Table:
        request = pb.FetchRequest(query=query, start=part * manifest.part_cells, count=manifest.part_cells)
        request.query.obs.extend((SOURCE, NAME))
        return fetch(inner.connection, request, None)

    with ThreadPoolExecutor(1, "cellfeed-names") as pool:
        fetching = deque(pool.submit(of, part) for part in parts[:1])
        for place in range(len(parts)):
            fetching.extend(pool.submit(of, part) for part in parts[place + 1 : place + 2])
            yield fetching.popleft().result()


def _results_of_rows(inner: Internals, function: Callable[[Any], Any], rows: Array) -> dict[str, Array]:
    with closing(inner.batches_of(iter([rows]))) as batches:
        return _results(function, next(batches), len(rows))


def _results(function: Callable[[Any], Any], batch: Any, cells: int) -> dict[str, Array]:
    torch = sys.modules.get("torch")
    with nullcontext() if torch is None else torch.no_grad():
        results = function(batch)
    if not isinstance(results, Mapping) or not results:
        raise Error(f"the function returned {short(results)}; return a dict of arrays, such as {{'embedding': z}}")
    return {name: _as_array(name, values, cells) for name, values in results.items()}


def _as_array(name: Any, values: Any, cells: int) -> Array:
    """A copy, since the function may use its memory again."""
    if not isinstance(name, str) or not name or name.startswith("feed_"):
        raise Error(f"the function returned the key {short(name)}; give each a name that does not begin with feed_")
    try:
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            values = (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
        array = np.array(values)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind in "fV" and array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    is_text = array.ndim == 1 and array.dtype.kind in "UOT"
    if array.shape[:1] != (cells,) or not array.size or not (is_text or array.dtype.kind in "biuf"):
        raise Error(
            f"the function's {name!r} is {short(values)}, of shape {tuple(getattr(values, 'shape', array.shape))}; "
            f"give a text, or a number or dense array of numbers, for each of the batch's {cells:,} cells"
        )
    return array
