"""The dataset that trainers iterate."""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfeed import _checks as check
from cellfeed import _migrations, _provenance, _query
from cellfeed._batch.assembler import Assembler, Batch, BatchColumn, Wanted, field_name, wanted_columns
from cellfeed._batch.layouts import Layout, as_anndata, quietly
from cellfeed._batch.producer import BatchProducer
from cellfeed._connection import Address, Connection, connection_of
from cellfeed._deal import Dealer
from cellfeed._epochs import saved
from cellfeed._epochs.marks import saved_mark
from cellfeed._epochs.meeting import Meeting, agreed_options
from cellfeed._epochs.passes import (
    EpochSampler,
    PassIterator,
    pass_batches,
    refuse_batching_loader,
    refuse_prepared_loader,
)
from cellfeed._epochs.position import EpochPosition
from cellfeed._epochs.sampler import SamplerDealer
from cellfeed._internals import Internals
from cellfeed._options import Batches, Grouped, Labels, Neighbors, Order, Sequential, Shuffle, Split, Text
from cellfeed._overlap import refuse_overlap_in_fit
from cellfeed._process import given_rank, worker_info
from cellfeed._query import CellSelection, Sources
from cellfeed._sources import given_sources
from cellfeed._steps import Step
from cellfeed._steps.pipeline import Pipeline
from cellfeed._terminal import waiting
from cellfeed._transport.calls import fetch_presence, prepare
from cellfeed._transport.numberings import Numbering, handed_out
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto import frames, limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

if TYPE_CHECKING or find_spec("torch") is not None:
    with waiting("loading torch"):
        from torch.utils.data import IterableDataset
else:
    from collections.abc import Iterable as IterableDataset


class _NoLength(Error, TypeError):
    """Python and trainers take a TypeError from `len` to mean that there is no length."""


class RemoteDataset(IterableDataset[Any]):
    """Batches from a cellfeed server, as plain dicts. Each pass over it is the next epoch.

    Creating it checks the options with the server, and keeps no connection. It keeps to the sources that are served
    then, whatever is added later. The same data, options and seed give the same batches. Iterate it in one thread at a
    time; to use workers, wrap it in `DataLoader(dataset, batch_size=None)`.

    Which cells: those that pass all of `sources` (ids), `where` (a filter on obs), `rows` (distinct numbers, as in
    `batch["index"]`) and `split`. None of them changes the rows, genes, labels or ids. `sources=state["sources"]`
    returns to the data of a saved state.

    What of them: `layer` as `X`, on `genes` in that order; the columns `obs`; and `layers`, `obsm` and `modalities`.
    `unknown_genes="zero"` keeps genes that the data lacks as empty columns. `neighbors` adds each cell's neighbours.

    In which order: `order` and `seed`. Every rank gets the same number of batches of up to `batch_size` cells;
    `drop_last` gives only full ones, `allow_empty` permits an empty one, and `repeat` never ends. `rank` and
    `world_size` are detected unless both are given. With `order=Batches(sampler)`, no `batch_size` is needed.

    In which form: the steps of `preprocess`, then `layout`, `dtype` and `device`, and last `transform(batch)`.

    `job` is a name for `cellfeed status`. `allow` lists the codes of findings to go on despite.

    It has `n_cells`, `genes`, `features` (by modality) and `categories` (by coded column, its labels by code).
    """

    _record: Mapping[str, Any] | None = None  # The provenance that it was made from.
    _split_ids: list[str] | None = None  # Of the sources, if the split rests on them.
    _is_the_users = True

    def __init__(
        self,
        address: Address,
        dataset: str | None = None,
        *,
        batch_size: int | None = None,
        sources: Sources = None,
        layer: str | None = "X",
        obs: Sequence[str | Labels | Text] = (),
        layers: Sequence[str] = (),
        obsm: Sequence[str] = (),
        modalities: Sequence[str] | Mapping[str, Sequence[str] | None] = (),
        neighbors: Neighbors | None = None,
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
        job: str | None = None,
        allow: Sequence[str] = (),
    ) -> None:
        connection = connection_of(address)
        form = Layout(layout, dtype, device)
        seed = check.whole("seed", seed, 0, 2**64 - 1)
        dealer = _dealer(batch_size, order, drop_last, repeat, allow_empty)
        if transform is not None and not callable(transform):
            raise Error(f"transform={short(transform)} cannot be called; give a function of the batch")
        fixed_rank = given_rank(rank, world_size)
        job = "" if job is None else check.text("job", job)
        limits.within("the length of job", len(job), limits.NAME_CHARS, "give a shorter name")
        wanted = wanted_columns(obs)
        pipeline = Pipeline(preprocess, layer is not None)

        query = _query.query(dataset, layer, CellSelection(sources, where, rows, split), genes, allow)
        _query.set_order(query, order, seed)
        self._set_unknown_genes(query, unknown_genes)
        query.layers.extend(check.texts("layers", layers))
        query.obsm.extend(check.texts("obsm", obsm))
        _query.add_modalities(query, modalities)
        _query.set_neighbors(query, neighbors)
        _query.add_fields(
            query, [*(field_name(name, column) for name, column in wanted.items()), *pipeline.recipe.fields]
        )

        prepared = prepare(connection, query)
        query.dataset = prepared.dataset
        if isinstance(order, Shuffle) and prepared.HasField("shuffle"):
            order = replace(order, block_size=prepared.shuffle.block_size, window=prepared.shuffle.window)
            _query.set_order(query, order, seed)
        self._sources = given_sources(sources).settled(prepared)
        # Rows that other datasets gave before this one was made may be numbered otherwise.
        earlier = [] if query.kept_sources else handed_out(connection.address, prepared.dataset)
        self._other_numberings = set(earlier) - {prepared.numbering}
        if query.kept_sources:
            self._sources.pin(query)
        self._identity = saved.identity(prepared, order, seed)
        self._allowed = (*query.allow, *prepared.allowed)
        self._options: dict[str, Any] = {
            "batch_size": batch_size if batch_size is None else check.whole("batch_size", batch_size, 1),
            "layer": layer,
            "obs": tuple(wanted.values()),
            "layers": tuple(query.layers),
            "obsm": tuple(query.obsm),
            "where": where,
            "split": split,
            "order": order,
            "seed": seed,
            "drop_last": dealer.drop_last,
            "repeat": dealer.repeat,
            "preprocess": pipeline.steps,
            "layout": form.name,
            "dtype": form.dtype,
            **({} if neighbors is None else {"neighbors": neighbors}),
        }
        self._describe(query, prepared, wanted, pipeline)
        self._producer = self._make_producer(connection, query, prepared, pipeline, form, transform)
        self._set_position(dealer.on(prepared.dataset, prepared.epoch_length), fixed_rank, job)
        self._judge(self._findings(query, prepared, pipeline))
        self._go_live(prepared)

    def _set_unknown_genes(self, query: pb.Query, unknown_genes: str) -> None:
        query.zero_unknown_genes = check.choice("unknown_genes", unknown_genes, ("error", "zero")) == "zero"
        if query.zero_unknown_genes and self._record is None:
            query.allow.extend(_provenance.ZEROS_ARE_MEANT)

    def _describe(self, query: pb.Query, prepared: pb.Prepared, wanted: Mapping[str, Wanted], steps: Pipeline) -> None:
        """Takes in what the batches will hold."""
        fields = {field.name: field for field in prepared.fields}
        self._name: str = prepared.dataset
        self.n_cells: int = prepared.selected_cells
        self.genes: list[str] = list(prepared.genes)
        self.features: dict[str, list[str]] = {
            modality.name: list(fields[frames.MODALITIES + modality.name].features) for modality in query.modalities
        }
        with self._named_errors():
            self._columns = [
                BatchColumn.of(name, column, fields[field_name(name, column)]) for name, column in wanted.items()
            ]
            steps.bind(self.genes)
        self.categories: dict[str, list[Any]] = {
            column.name: column.categories for column in self._columns if column.categories is not None
        }
        self._label_marks = saved.label_marks(self._columns)
        self._measured = list(prepared.measured), list(prepared.source_axis)
        self._scales = [copy.deepcopy(scale) for scale in prepared.scales]  # A part of a message keeps all of it.
        self._split_ids = list(prepared.sources) if _provenance.rests_on_ids(self._options["split"]) else None

    def _make_producer(
        self,
        connection: Connection,
        query: pb.Query,
        prepared: pb.Prepared,
        pipeline: Pipeline,
        form: Layout,
        transform: Callable[[Batch], Any] | None,
    ) -> BatchProducer:
        set_size = query.order.grouped.size or None
        reader = FrameReader(
            prepared,
            frames.companions_of(query),
            list(pipeline.recipe.from_text),
            [column.field for column in self._columns],
        )
        # A step of the caller's own gets whole tensors, which go to the device afterwards.
        assembled = form if pipeline.recipe.own is None else form.on_the_host()
        assembler = Assembler(prepared, self._columns, pipeline, assembled, query.seed, set_size)
        # Loads the kernels here, once, and not in every forked worker.
        quietly(lambda: assembler.rehearse(Rows.merged([reader.empty()], False)))
        request = pb.StreamRequest(query=query, digests=prepared.digests, zstd=connection.compression == "zstd")
        return BatchProducer(
            name=self._name,
            connection=connection,
            request=request.SerializeToString(),
            reader=reader,
            by_row=not prepared.paging,
            assembler=assembler,
            layout=form,
            transform=transform,
            sources=self._sources,
            warned={f"dataset {self._name!r}: {Finding.of(one)}" for one in prepared.findings},
        )

    def _set_position(self, dealer: Dealer, rank: tuple[int, int] | None, job: str) -> None:
        judge = partial(check.judge, allow=self._allowed, dataset=self._name)
        self._position = EpochPosition(dealer, rank, job, judge)
        self._stats = Stats()
        self._meeting = Meeting(
            self._name,
            self._producer.connection,
            agreed_options(self._identity, dealer),
            epochs_differ=not isinstance(self._options["order"], Sequential),
            made_in_worker=worker_info() is not None,
            allowed=self._allowed,
        )

    def _findings(self, query: pb.Query, prepared: pb.Prepared, pipeline: Pipeline) -> Iterator[Finding]:
        """The server's and the client's, so that one error has them all."""
        yield from map(Finding.of, prepared.findings)
        yield from pipeline.findings(self._scales, genes_are_chosen=bool(query.genes))
        for column in self._columns:
            yield from column.findings
        if self._record is not None:
            yield from _provenance.other_split(self._record, self._options["split"], prepared)
            yield from _provenance.absent_genes(prepared)
            yield from _provenance.new_labels(self._columns)

    def _go_live(self, prepared: pb.Prepared) -> None:
        """Once it is known not to be refused."""
        if self._is_the_users:
            self._numbering = Numbering(self._producer.connection.address, self._name, prepared.numbering)
        self._meeting.announce(self._position)
        if os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("0", "false"):
            check.warn("GRPC_ENABLE_FORK_SUPPORT=0 makes forked workers hang; unset it, or start workers with spawn")

    def _judge(self, findings: Iterable[Finding]) -> None:
        check.judge(findings, self._allowed, self._name)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"dataset {self._name!r}: {error}") from None

    @property
    def _internals(self) -> Internals:
        _migrations.require_current(self)
        return Internals(
            options=self._options,
            sources=self._sources,
            fingerprint=self._identity["fingerprint"],
            n_cells=self.n_cells,
            allowed=self._allowed,
            scales=self._scales,
            unknown_labels={column.name: column.unknown for column in self._columns if column.unknown},
            position=self._position,
            _producer=self._producer,
        )

    @cached_property
    def measured(self) -> Array:
        """bool [source, gene]. A row is found by its source's `feed_source` code."""
        axes, of_source = self._measured
        masks = [np.unpackbits(np.frombuffer(axis, np.uint8), count=len(self.genes)) for axis in axes]
        return np.array(masks, np.bool_)[of_source]

    @cached_property
    def presence(self) -> dict[str, Array]:
        """Of a Census: for each `dataset_id`, which of `genes` it measured. The server is asked at first use."""
        return fetch_presence(self._producer.connection, self._internals.query(), len(self.genes))

    def __iter__(self) -> Iterator[Any]:
        """A pass: the next epoch, or what `set_epoch` or a loaded state chose. It begins at its first `next`."""
        _migrations.require_current(self)
        refuse_overlap_in_fit(self)
        refuse_prepared_loader(self._position)
        refuse_batching_loader()
        number = self._position.new_iterator()
        return PassIterator(self._position, number, self._pass(number))

    def _pass(self, iterator: int) -> Generator[Any, None, None]:
        current = self._position.begin(iterator)
        self._stats = Stats()
        try:
            yield from pass_batches(self._producer, self._position, self._meeting, current, self._stats)
        finally:
            self._position.end(iterator)

    def _require_end(self) -> None:
        if self._position.dealer.repeat:
            raise _NoLength(f"dataset {self._name!r} has repeat=True, so it has no length; count steps yourself")
        if not self._position.dealer.has_length:
            raise _NoLength(f"dataset {self._name!r} has no length, since its sampler has none; give that a __len__")

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, which is the same on every rank."""
        self._require_end()
        deal = self._position.dealer.deal(0, self._position.rank()[1])
        # Given a length of 0, Lightning would skip training and never iterate.
        self._position.dealer.require_a_batch(deal)
        return deal.steps

    def __bool__(self) -> bool:
        return True

    @property
    def steps_left(self) -> int:
        """The batches still to come in the pass under way, or else in the next one."""
        self._require_end()
        return self._position.steps_left()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass this epoch. A loaded position in the same epoch is kept."""
        _migrations.require_current(self)
        refuse_prepared_loader(self._position)
        self._position.set_epoch(check.whole("epoch", epoch, 0, limits.EPOCHS))

    batch_sampler = None  # Lightning reads this of any loader that has a sampler.

    @property
    def sampler(self) -> "EpochSampler":
        """Lightning tells the epoch only to a loader's sampler."""
        return EpochSampler(self._position, self._position.dealer.repeat)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position after the batches yielded, or after `steps_done` of this pass. It is the same on every rank.

        Only a sharded sampler's differs.
        """
        position = self._position.to_save(None if steps_done is None else check.whole("steps_done", steps_done))
        labels = {"labels": dict(self._label_marks)} if self._label_marks else {}
        about = {"order": dict(self._identity["order"]), "sources": self._sources.saved()}
        drawn = position["position"] if position["position"] < self._position.dealer.length else 0
        marks = self._position.marks.to_save(position["epoch"], drawn)
        return {**self._identity, **about, **labels, **position, **marks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved position, on any world size and batch size."""
        _migrations.require_current(self)
        with self._named_errors():
            place = saved.checked(state, self._identity, self._sources, self._position.dealer)
        self._judge(saved.changed_labels(state, self._label_marks, self._columns))
        self._position.load(*place, saved_mark(state))
        self._position.marks.opening(state.get("sampler_opening"))

    def batch_at(self, epoch: int, step: int) -> Any:
        """This rank's batch at a step of a whole epoch. The position does not move."""
        _migrations.require_current(self)
        if isinstance(self._position.dealer, SamplerDealer):
            raise Error(f"dataset {self._name!r}: only its sampler knows a step's rows; pass those to take(rows)")
        rank, world, _ = self._position.rank()
        deal = self._position.dealer.deal(0, world)
        epoch = check.whole("epoch", epoch, 0, limits.EPOCHS)
        if check.whole("step", step) >= deal.steps:
            raise Error(f"dataset {self._name!r}: step={step} but an epoch has {deal.steps} steps; give a lower one")
        self._position.dealer.validate(deal)
        with closing(self._producer.batches(epoch, deal, rank, range(step, step + 1), None, Stats())) as batches:
            return next(batches)

    def take(self, rows: Any) -> Any:
        """One batch of these selected rows, in their order and the dataset's form. The position does not move.

        Rows are numbered as in `batch["index"]`, and may repeat. Random steps draw by the seed, the epoch and the row.
        """
        _migrations.require_current(self)
        with self._named_errors():
            listed = _query.listed_rows("rows", rows)
        self._refuse_renumbered_rows()
        return self._producer.take(self._position.latest_epoch(), listed)

    def _refuse_renumbered_rows(self) -> None:
        """As `rows=` would be, until this dataset has given row numbers of its own."""
        if not self._other_numberings or self._stats.batches:
            return
        if others := self._other_numberings.intersection(handed_out(self._producer.connection.address, self._name)):
            query = self._internals.query()
            query.order.CopyFrom(pb.Order(listed=pb.Order.Listed()))
            query.numberings.extend(sorted(others))
            found = prepare(self._producer.connection, query).findings
            self._judge(Finding.of(finding) for finding in found if finding.code == "renumbered_rows")
        self._other_numberings = set()

    def stats(self) -> dict[str, Any]:
        """The latest pass in this process: its rate, the time spent waiting, and what limited it."""
        return self._stats.summary()

    def to_anndata(self, batch: Batch) -> Any:
        """A batch as AnnData, with obs as a DataFrame of labels."""
        return as_anndata(batch, self.genes, self.categories, self.features)

    def provenance(self) -> dict[str, Any]:
        """A JSON-able record to keep beside a model: the fingerprint, genes, labels and options."""
        held = {"genes": self.genes, "labels": self.categories, "options": self._options}
        optional = {"features": self.features, "ids": self._split_ids}
        return _provenance.record(self._name, self._identity, held, optional)

    @classmethod
    def from_provenance(
        cls, address: Address, record: Mapping[str, Any], dataset: str | None = None, **options: Any
    ) -> "RemoteDataset":
        """Other data in stored order, with the record's genes, label codes and preprocessing. `options` override.

        `Mask` and `Thin` are left out, and random choices depend on the cell alone. A split must be the record's own.
        If the record had a `Map`, give it again as `preprocess=[Map(function)]`.
        """
        result = cls.__new__(cls)
        result._record = record  # Before it is judged, so that one error has all of the refusals.
        cls.__init__(result, address, dataset, **_provenance.options(record, options))
        return result

    def __repr__(self) -> str:
        shown = ("batch_size", "order", "layer", "where", "split", "preprocess", "layout")
        options = "".join(f"\n  {name}: {short(self._options[name], 200)}" for name in shown if self._options[name])
        columns = ", ".join(
            c.name + (f" ({len(c.categories):,} labels)" if c.categories else "") for c in self._columns
        )
        size = f"{self.n_cells:,} cells, {len(self.genes):,} genes"
        head = f"RemoteDataset {self._name!r} at {self._producer.connection}: {size}"
        return head + options + (f"\n  obs: {columns}" if columns else "")


class InnerDataset(RemoteDataset):
    """One that cellfeed reads for itself, so the user never sees its row numbers."""

    _is_the_users = False


def with_own_position(dataset: RemoteDataset) -> RemoteDataset:
    """A copy whose passes leave the original where it stands."""
    twin = copy.copy(dataset)
    dealer = dataset._position.dealer
    twin._position = copy.deepcopy(dataset._position, {id(dealer): dealer})  # A sampler is not copied.
    return twin


def _dealer(batch_size: int | None, order: Order, drop_last: bool, repeat: bool, allow_empty: bool) -> Dealer:
    """From the arguments, checked. The server has yet to give its name and length."""
    if isinstance(order, Batches):
        if check.flag("repeat", repeat):
            raise Error("repeat=True is for cellfeed's own orders; for no end, give Batches a sampler that has none")
        return SamplerDealer.of(order, check.flag("drop_last", drop_last), check.flag("allow_empty", allow_empty))
    if batch_size is None:
        raise Error("batch_size is missing; give the number of cells in a batch, or order=Batches(sampler)")
    batch_size = check.whole("batch_size", batch_size, 1, limits.BATCH_SIZE)
    unit = order.size if isinstance(order, Grouped) else 1
    if batch_size % unit:
        raise Error(f"batch_size={batch_size} does not hold whole sets of {unit}; make it a multiple of the size")
    return Dealer(
        name="",
        length=0,
        batch_size=batch_size,
        unit=unit,
        drop_last=check.flag("drop_last", drop_last),
        repeat=check.flag("repeat", repeat),
        allow_empty=check.flag("allow_empty", allow_empty),
    )
