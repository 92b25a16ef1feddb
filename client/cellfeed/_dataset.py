"""The dataset that trainers iterate."""

import copy
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfeed import _anndata, _provenance, _query
from cellfeed import _checks as check
from cellfeed._batch.assembler import Assembler, Batch
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.columns import BatchColumn, field_name, wanted_columns
from cellfeed._batch.layouts import Layout, quietly
from cellfeed._batch.pipeline import Pipeline
from cellfeed._batch.producer import BatchProducer
from cellfeed._connection import Address, connection_of
from cellfeed._epochs import saved
from cellfeed._epochs.dealer import Dealer
from cellfeed._epochs.meeting import Meeting, agreed_options
from cellfeed._epochs.passes import (
    EpochSampler,
    PassIterator,
    pass_batches,
    refuse_batching_loader,
    refuse_prepared_loader,
)
from cellfeed._epochs.position import EpochPosition
from cellfeed._epochs.ranks import given_rank
from cellfeed._options import Grouped, Labels, Order, Sequential, Shuffle, Split, Text
from cellfeed._overlap import refuse_overlap_in_fit
from cellfeed._preprocess import Step
from cellfeed._sources import KeptSources, given_sources
from cellfeed._torch import worker_info
from cellfeed._transport.queries import fetch_presence, prepare
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto import frames, limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_proto.waiting import waiting

if TYPE_CHECKING or find_spec("torch") is not None:
    with waiting("loading torch"):
        from torch.utils.data import IterableDataset
else:
    from collections.abc import Iterable as IterableDataset


class _NoLength(Error, TypeError):
    """Python and trainers take a TypeError from `len` to mean that there is no length."""


class RemoteDataset(IterableDataset[Any]):
    """Batches from a cellfeed server, as plain dicts. Each pass over it is the next epoch.

    docs/reference.md describes the options. Creating it checks them with the server and keeps no connection.
    """

    _record: Mapping[str, Any] | None = None  # The provenance that it was made from.

    def __init__(
        self,
        address: Address,
        dataset: str | None = None,
        *,
        batch_size: int,
        sources: Sequence[str] | Mapping[str, Any] | None = None,
        layer: str | None = "X",
        obs: Sequence[str | Labels | Text] = (),
        layers: Sequence[str] = (),
        obsm: Sequence[str] = (),
        modalities: Sequence[str] | Mapping[str, Sequence[str] | None] = (),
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
        allow_empty, self._repeat = check.flag("allow_empty", allow_empty), check.flag("repeat", repeat)
        drop_last, fixed_rank = check.flag("drop_last", drop_last), given_rank(rank, world_size)
        job = "" if job is None else check.text("job", job)
        limits.within("the length of job", len(job), limits.NAME_CHARS, "give a shorter name")
        wanted, pipeline = wanted_columns(obs), Pipeline(preprocess, layer is not None)

        query = _query.query(dataset, layer, where, rows, split, genes)
        _query.set_order(query, order, seed)
        query.zero_unknown_genes = check.choice("unknown_genes", unknown_genes, ("error", "zero")) == "zero"
        query.allow.extend(check.allowed(allow))
        if query.zero_unknown_genes and self._record is None:
            query.allow.extend(_provenance.ZEROS_ARE_MEANT)
        query.layers.extend(check.texts("layers", layers))
        query.obsm.extend(check.texts("obsm", obsm))
        _query.add_modalities(query, modalities)
        names = [field_name(name, column) for name, column in wanted.items()]
        _query.add_fields(query, [*names, *pipeline.fields])
        if sources is not None:
            given_sources(sources).pin(query)

        prepared = prepare(connection, query)
        self._sources = KeptSources.of(prepared)
        if sources is not None:
            self._sources.pin(query)
        query.dataset = self._name = prepared.dataset
        # A state's sources only keep a job to the data that it began with.
        self._selects_cells = bool(query.selection.ByteSize()) or not isinstance(sources, Mapping | None)
        if isinstance(order, Shuffle) and prepared.HasField("shuffle"):
            order = replace(order, block_size=prepared.shuffle.block_size, window=prepared.shuffle.window)
            _query.set_order(query, order, seed)
        fields = {field.name: field for field in prepared.fields}
        self.n_cells: int = prepared.selected_cells
        self.genes: list[str] = list(prepared.genes)
        self.features: dict[str, list[str]] = {
            modality.name: list(fields[frames.MODALITIES + modality.name].features) for modality in query.modalities
        }
        try:
            self._columns = [
                BatchColumn.of(name, column, fields[field_name(name, column)]) for name, column in wanted.items()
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
        reader = FrameReader(prepared, paired, pipeline.raw_text, names)
        assembler = Assembler(
            prepared, self._columns, pipeline, form, seed, paired, unit if isinstance(order, Grouped) else None
        )
        by_row = not prepared.paging
        self._producer = BatchProducer(
            self._name, connection, request.SerializeToString(), reader, by_row, assembler, form, transform
        )
        self._producer.sources = self._sources
        self._dealer = Dealer(self._name, prepared.epoch_length, batch_size, unit, drop_last, self._repeat, allow_empty)
        self._allowed = (*query.allow, *prepared.allowed)
        judge = partial(check.judge, allow=self._allowed, dataset=self._name)
        self._position, self._stats = EpochPosition(self._dealer, fixed_rank, job, judge), Stats()
        self._identity = saved.identity(prepared, order, seed)
        self._meeting = Meeting(
            self._name,
            connection,
            agreed_options(self._identity, self._dealer),
            epochs_differ=not isinstance(order, Sequential),
            made_in_worker=worker_info() is not None,
            allowed=self._allowed,
        )
        self._label_marks = saved.label_marks(self._columns)
        self._options = {
            **{"batch_size": batch_size, "layer": layer, "obs": tuple(wanted.values()), "layers": tuple(query.layers)},
            **{"obsm": tuple(query.obsm), "where": where, "split": split, "order": order, "seed": seed},
            **{"drop_last": drop_last, "repeat": self._repeat, "preprocess": pipeline.steps},
            **{"layout": form.name, "dtype": form.dtype},
        }
        # Loads the kernels here, once, and not in every forked worker.
        quietly(lambda: assembler.batch(Rows.merged([reader.empty()], False), 0, Buffers()))
        self._scales = [copy.deepcopy(scale) for scale in prepared.scales]  # A part of a message keeps all of it.
        about_columns = [finding for column in self._columns for finding in column.findings]
        findings = [*map(Finding.of, prepared.findings), *pipeline.findings(self._scales), *about_columns]
        if genes is None:
            findings += pipeline.unranked()
        if self._record is not None:
            findings += _provenance.other_split(self._record, split, self._identity["fingerprint"])
            findings += _provenance.absent_genes(prepared)
            findings += _provenance.new_labels(self._columns)
        self._judge(findings)
        self._producer.warned.update(f"dataset {self._name!r}: {Finding.of(one)}" for one in prepared.findings)
        self._meeting.announce(self._position)
        if os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("0", "false"):
            check.warn("GRPC_ENABLE_FORK_SUPPORT=0 makes forked workers hang; unset it, or start workers with spawn")

    def _judge(self, findings: Iterable[Finding]) -> None:
        """Refuses or warns, but for the codes that this dataset or its server allows."""
        check.judge(findings, self._allowed, self._name)

    def _pinned_query(self) -> pb.Query:
        """Its query, kept to the sources that were served when it was made."""
        query = pb.StreamRequest.FromString(self._producer.request).query
        self._sources.pin(query)
        return query

    @cached_property
    def measured(self) -> Array:
        """bool [source, gene]. A row is found by its source's `feed_source` code."""
        axes, of_source = self._measured
        masks = [np.unpackbits(np.frombuffer(axis, np.uint8), count=len(self.genes)) for axis in axes]
        return np.array(masks, np.bool_)[of_source]

    @cached_property
    def presence(self) -> dict[str, Array]:
        """Of a Census: for each `dataset_id`, which of `genes` it measured. The server is asked at first use."""
        return fetch_presence(self._producer.connection, self._pinned_query(), len(self.genes))

    def _require_this_release(self) -> None:
        """An earlier release's pickle still loads, since a checkpoint may hold it, and still gives its state."""
        if "_meeting" not in vars(self):
            raise Error(
                "this RemoteDataset was pickled by an earlier release of cellfeed, and cannot be read; "
                "make it again, and give this one's state_dict() to its load_state_dict"
            )

    def __iter__(self) -> Iterator[Any]:
        self._require_this_release()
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
        if self._repeat:
            raise _NoLength(f"dataset {self._name!r} has repeat=True, so it has no length; count steps yourself")

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, which is the same on every rank."""
        self._require_end()
        deal = self._dealer.deal(0, self._position.rank()[1])
        self._dealer.require_a_batch(deal)  # Given a length of 0, Lightning would skip training and never iterate.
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
        self._require_this_release()
        refuse_prepared_loader(self._position)
        self._position.set_epoch(check.whole("epoch", epoch, 0, limits.EPOCHS))

    batch_sampler = None  # Lightning reads this of any loader that has a sampler.

    @property
    def sampler(self) -> "EpochSampler":
        """Lightning tells the epoch only to a loader's sampler."""
        return EpochSampler(self._position, self._repeat)

    def state_dict(self, steps_done: int | None = None) -> dict[str, Any]:
        """The position after the batches yielded, or after `steps_done` of this pass. It is the same on every rank."""
        position = self._position.to_save(None if steps_done is None else check.whole("steps_done", steps_done))
        labels = {"labels": dict(self._label_marks)} if self._label_marks else {}
        about = {"order": dict(self._identity["order"]), "sources": self._sources.saved()}
        return {**self._identity, **about, **labels, **position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved position, on any world size and batch size."""
        self._require_this_release()
        try:
            place = saved.checked(state, self._identity, self._sources, self._dealer.length, self._dealer.unit)
        except Error as error:
            raise Error(f"dataset {self._name!r}: {error}") from None
        self._judge(saved.changed_labels(state, self._label_marks, self._columns))
        self._position.load(*place)

    def batch_at(self, epoch: int, step: int) -> Any:
        """This rank's batch at a step of a whole epoch. The position does not move."""
        self._require_this_release()
        rank, world, _ = self._position.rank()
        deal, epoch = self._dealer.deal(0, world), check.whole("epoch", epoch, 0, limits.EPOCHS)
        if check.whole("step", step) >= deal.steps:
            raise Error(f"dataset {self._name!r}: step={step} but an epoch has {deal.steps} steps; give a lower one")
        self._dealer.validate(deal)
        with closing(self._producer.batches(epoch, deal, rank, range(step, step + 1), None, Stats())) as batches:
            return next(batches)

    def stats(self) -> dict[str, Any]:
        """The latest pass in this process: its rate, the time spent waiting, and what limited it."""
        return self._stats.summary()

    def to_anndata(self, batch: Batch) -> Any:
        """A batch as AnnData, with obs as a DataFrame of labels."""
        return _anndata.convert(batch, self.genes, self.categories, self.features)

    def provenance(self) -> dict[str, Any]:
        """A JSON-able record to keep beside a model: the fingerprint, genes, labels and options."""
        return _provenance.record(self._name, self._identity, self.genes, self.categories, self._options, self.features)

    @classmethod
    def from_provenance(
        cls, address: Address, record: Mapping[str, Any], dataset: str | None = None, **options: Any
    ) -> "RemoteDataset":
        """Other data in stored order, with the record's genes, label codes and preprocessing. `options` override.

        `Mask` and `Thin` are left out, and random choices depend on the cell alone. A split must be the record's own.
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
