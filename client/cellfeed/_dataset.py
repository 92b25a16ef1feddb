"""The dataset that trainers iterate."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfeed import _anndata, _provenance, _query
from cellfeed import _checks as check
from cellfeed._batch.assembler import Assembler, Batch
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.columns import Column, field_name, wanted_columns
from cellfeed._batch.layouts import Layout, quietly
from cellfeed._batch.pipeline import Pipeline
from cellfeed._client import prepare
from cellfeed._connection import Address, connection_of
from cellfeed._epochs import saved
from cellfeed._epochs.passes import Feed, PassIterator, check_loader, inside_lightning_training
from cellfeed._epochs.position import Cursor
from cellfeed._epochs.shared import worker_info
from cellfeed._options import Grouped, Labels, Order, Shuffle, Split, Text
from cellfeed._preprocess import Step
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto import limits
from cellfeed_proto.deal import Deal
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

if TYPE_CHECKING or find_spec("torch") is not None:
    from torch.utils.data import IterableDataset
else:
    from collections.abc import Iterable as IterableDataset


class _Endless(Error, TypeError):
    """Python and trainers take a TypeError from `len` to mean that there is no length."""


class RemoteDataset(IterableDataset[Any]):
    """Batches from a cellfeed server, as plain dicts. Each pass over it is the next epoch.

    docs/reference.md describes the options. Creating it checks them with the server and keeps no connection.
    """

    def __init__(
        self,
        address: Address,
        dataset: str | None = None,
        *,
        batch_size: int,
        layer: str | None = "X",
        obs: Sequence[str | Labels | Text] = (),
        layers: Sequence[str] = (),
        obsm: Sequence[str] = (),
        genes: Sequence[str] | None = None,
        unknown_genes: str = "error",
        where: str | None = None,
        rows: Any = None,
        split: Split | None = None,
        order: Order = Shuffle(),  # noqa: B008  (it is frozen)
        seed: int = 0,
        drop_last: bool = False,
        allow_empty: bool = False,
        repeat: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        preprocess: Sequence[Step] = (),
        layout: str = "csr",
        dtype: Any = "float32",
        device: Any = None,
        transform: Callable[[Batch], Any] | None = None,
    ) -> None:
        connection, form = connection_of(address), Layout(layout, dtype, device)
        batch_size, seed = (
            check.whole("batch_size", batch_size, 1, limits.BATCH_SIZE),
            check.whole("seed", seed, 0, 2**64 - 1),
        )
        unit = order.size if isinstance(order, Grouped) else 1
        if batch_size % unit:
            raise Error(f"batch_size={batch_size} does not hold whole sets of {unit}; make it a multiple of the size")
        if transform is not None and not callable(transform):
            raise Error(f"transform={short(transform)} cannot be called; give a function of the batch")
        self._allow_empty, self._repeat = check.flag("allow_empty", allow_empty), check.flag("repeat", repeat)
        drop_last, given_rank = check.flag("drop_last", drop_last), _given_rank(rank, world_size)
        wanted, pipeline = wanted_columns(obs), Pipeline(preprocess, layer is not None)

        query = _query.query(dataset, layer, where, rows, split, genes)
        query.order.CopyFrom(_query.order_message(order))
        query.seed = seed
        query.zero_unknown_genes = check.choice("unknown_genes", unknown_genes, ("error", "zero")) == "zero"
        query.layers.extend(check.texts("layers", layers))
        query.obsm.extend(check.texts("obsm", obsm))
        names = [field_name(name, column) for name, column in wanted.items()]
        raw_text = [] if pipeline.one_hot is None else [f"text/{pipeline.one_hot.column}"]
        for name in dict.fromkeys([*names, *raw_text, *(["obs/feed_total"] if pipeline.normalize else [])]):
            group, _, column = name.partition("/")
            getattr(query, group).append(column)

        prepared = prepare(connection, query)
        query.dataset = self._name = prepared.dataset
        fields = {field.name: field for field in prepared.fields}
        self.n_cells: int = prepared.selected_cells
        self.genes: list[str] = list(prepared.genes)
        try:
            self._columns = [
                Column.of(name, column, fields[field_name(name, column)]) for name, column in wanted.items()
            ]
            pipeline.bind(self.genes)
        except Error as error:
            raise Error(f"dataset {self._name!r}: {error}") from None
        self.categories: dict[str, list[Any]] = {
            c.name: c.categories for c in self._columns if c.categories is not None
        }
        self._measured = list(prepared.measured), list(prepared.source_axis)

        paired = query.order.grouped.HasField("controls")
        request = pb.StreamRequest(query=query, digests=prepared.digests, zstd=connection.compression == "zstd")
        reader = FrameReader(prepared, paired, raw_text, names)
        assembler = Assembler(prepared, self._columns, pipeline, form, seed, paired)
        by_row = not prepared.paging
        self._feed = Feed(
            self._name, connection, request.SerializeToString(), reader, by_row, assembler, form, transform
        )
        self._dealer = partial(_deal, prepared.epoch_length, batch_size, unit, drop_last, self._repeat)
        self._cursor, self._stats = Cursor(self._dealer, given_rank), Stats()
        self._made_in_worker = worker_info() is not None
        self._identity = saved.identity(prepared, order, seed)
        self._label_marks = saved.label_marks(self._columns)
        self._options = {
            **{"batch_size": batch_size, "layer": layer, "obs": tuple(wanted.values()), "layers": tuple(query.layers)},
            **{"obsm": tuple(query.obsm), "where": where, "split": split, "order": order, "seed": seed},
            **{"drop_last": drop_last, "repeat": self._repeat, "preprocess": pipeline.steps},
            **{"layout": form.name, "dtype": form.dtype},
        }
        # Loads the kernels here, once, and not in every forked worker.
        quietly(lambda: assembler.batch(Rows.merged([reader.empty()], False), 0, Buffers()))
        doubts = [column.doubt for column in self._columns if column.doubt]
        for warning in (*prepared.warnings, *pipeline.warnings(prepared), *doubts):
            self._feed.warn(f"dataset {self._name!r}: {warning}")
        if os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("0", "false"):
            check.warn("GRPC_ENABLE_FORK_SUPPORT=0 makes forked workers hang; unset it, or start workers with spawn")

    @cached_property
    def measured(self) -> Array:
        """bool [source, gene]. A row is found by its source's `feed_source` code."""
        axes, of_source = self._measured
        masks = [np.unpackbits(np.frombuffer(axis, np.uint8), count=len(self.genes)) for axis in axes]
        return np.array(masks, np.bool_)[of_source]

    def __iter__(self) -> Iterator[Any]:
        wrapped, number = check_loader(), self._cursor.new_iterator()
        return PassIterator(self._cursor, number, self._pass(number, wrapped))

    def _pass(self, iterator: int, wrapped: bool) -> Generator[Any, None, None]:
        if self._cursor.untouched():
            if self._made_in_worker:
                check.warn("a dataset made inside a DataLoader worker starts at epoch 0 each time; make it outside")
            elif wrapped and inside_lightning_training():
                check.warn(
                    "a DataLoader hides the dataset from Lightning, so a resumed run will start at epoch 0; "
                    "pass the RemoteDataset itself, or use RemoteDataModule"
                )
        current = self._cursor.begin(iterator, self._check_deal)
        self._stats = Stats()
        batches = self._feed.batches(
            current.epoch, current.deal, current.trainer.rank, current.steps, current.trainer, self._stats
        )
        try:
            for step in current.steps:
                made = [next(batches)]
                self._cursor.advance(current, step)
                if step == current.steps[-1]:
                    batches.close()  # A trainer that knows the length never asks again.
                yield made.pop()
        finally:
            batches.close()
            self._cursor.end(iterator)

    def _check_deal(self, deal: Deal) -> None:
        left = (deal.length - deal.start) // deal.unit
        if deal.has_empty_batch and not self._allow_empty:
            raise Error(
                f"dataset {self._name!r}: {left:,} {'sets' if deal.unit > 1 else 'cells'} cannot give each of "
                f"{deal.world} ranks the same number of batches unless some are empty; "
                "use fewer ranks or a larger batch_size, or pass drop_last=True or allow_empty=True"
            )
        if not deal.steps and not deal.start:
            check.warn(
                f"dataset {self._name!r}: drop_last leaves no batch of its {deal.length:,} cells; lower batch_size"
            )

    def _require_end(self) -> None:
        if self._repeat:
            raise _Endless(f"dataset {self._name!r} has repeat=True, so it has no length; count steps yourself")

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, which is the same on every rank."""
        self._require_end()
        return self._dealer(0, self._cursor.rank()[1]).steps

    def __bool__(self) -> bool:
        return True

    @property
    def steps_left(self) -> int:
        """The batches still to come in the pass under way, or else in the next one."""
        self._require_end()
        return self._cursor.steps_left()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch. A loaded position in the same epoch is kept."""
        self._cursor.set_epoch(check.whole("epoch", epoch, 0, limits.EPOCHS))

    batch_sampler = None  # Lightning reads this of any loader that has a sampler.

    @property
    def sampler(self) -> "_EpochHook":
        """Lightning tells the epoch only to a loader's sampler."""
        return _EpochHook(self._cursor, self._repeat)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position after the batches yielded, or after `steps_done` of this pass. It is the same on every rank."""
        position = self._cursor.position(None if steps_done is None else check.whole("steps_done", steps_done))
        labels = {"labels": dict(self._label_marks)} if self._label_marks else {}
        return {**self._identity, "order": dict(self._identity["order"]), **labels, **position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved position, on any world size and batch size."""
        deal = self._dealer(0, 1)
        try:
            place = saved.checked(state, self._identity, deal.length, deal.unit)
        except Error as error:
            raise Error(f"dataset {self._name!r}: {error}") from None
        if recoded := saved.recoded(state, self._label_marks, self._columns):
            check.warn(
                f"dataset {self._name!r}: the labels of {some(recoded)} have changed since the state was saved, so "
                "their codes mean other labels now; pin the old codes with Labels(column, vocab), or with "
                "RemoteDataset.from_provenance"
            )
        self._cursor.load(*place)

    def batch_at(self, epoch: int, step: int) -> Any:
        """This rank's batch at a step of a whole epoch. It moves no cursor."""
        rank, world, _ = self._cursor.rank()
        deal, epoch = self._dealer(0, world), check.whole("epoch", epoch, 0, limits.EPOCHS)
        if check.whole("step", step) >= deal.steps:
            raise Error(f"dataset {self._name!r}: step={step} but an epoch has {deal.steps} steps; give a lower one")
        self._check_deal(deal)
        with closing(self._feed.batches(epoch, deal, rank, range(step, step + 1), None, Stats())) as batches:
            return next(batches)

    def stats(self) -> dict[str, Any]:
        """The latest pass in this process: its rate, the time spent waiting, and what limited it."""
        return self._stats.summary()

    def to_anndata(self, batch: Batch) -> Any:
        """A batch as AnnData, with obs as a DataFrame of labels."""
        return _anndata.convert(batch, self.genes, self.categories)

    def provenance(self) -> dict[str, Any]:
        """A JSON-able record to keep beside a model: the fingerprint, genes, labels and options."""
        return _provenance.record(self._name, self._identity, self.genes, self.categories, self._options)

    @classmethod
    def from_provenance(
        cls, address: Address, record: Mapping[str, Any], dataset: str | None = None, **options: Any
    ) -> "RemoteDataset":
        """Other data in stored order, with the record's genes, label codes and preprocessing. `options` override."""
        result = cls(address, dataset, **_provenance.options(record, options))
        if "unknown_genes" not in options and (absent := int((~result.measured.any(0)).sum())):
            check.warn(f"dataset {result._name!r} lacks {absent:,} of the record's genes; they are zero")
        for column in result._columns:
            if column.unknown:
                check.warn(f"dataset {result._name!r}: {column.name!r} has new labels: {short(column.unknown)}")
        return result

    def __repr__(self) -> str:
        shown = ("batch_size", "order", "layer", "where", "split", "preprocess", "layout")
        options = "".join(f"\n  {name}: {short(self._options[name], 200)}" for name in shown if self._options[name])
        columns = ", ".join(
            c.name + (f" ({len(c.categories):,} labels)" if c.categories else "") for c in self._columns
        )
        size = f"{self.n_cells:,} cells, {len(self.genes):,} genes"
        head = f"RemoteDataset {self._name!r} at {self._feed.connection}: {size}"
        return head + options + (f"\n  obs: {columns}" if columns else "")


class _EpochHook:
    def __init__(self, cursor: Cursor, repeat: bool) -> None:
        self._cursor, self._repeat = cursor, repeat

    def set_epoch(self, epoch: int) -> None:
        if not self._repeat:
            self._cursor.set_epoch(epoch)
        else:
            # An endless stream crosses several epochs inside one of the trainer's, so it keeps its own count.
            check.warn("with repeat=True, Lightning reads ahead and may skip cells on resuming; use RemoteDataModule")


def _deal(length: int, batch: int, unit: int, drop_last: bool, repeat: bool, start: int, world: int) -> Deal:
    return Deal(length, start, batch, world, unit, drop_last, repeat)


def _given_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise Error(f"rank={rank} and world_size={world_size}: give both, or neither")
    world = check.whole("world_size", world_size, 1, limits.WORLD_SIZE)
    if check.whole("rank", rank or 0) >= world:
        raise Error(f"rank={rank} is not below world_size={world}; ranks count from 0")
    return int(rank or 0), world
