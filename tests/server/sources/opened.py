"""Sources opened in this process, which is far quicker than a server."""

import numpy as np
from scipy import sparse

from cellfeed_proto.findings import Subject
from cellfeed_server.catalog.ids import SourceId
from cellfeed_server.catalog.opening import open_record
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset.genes import join_matrix
from cellfeed_server.dataset.members import Harmoniser
from cellfeed_server.dataset.packings import Packing
from cellfeed_server.dataset.served import serve
from cellfeed_server.dataset.tracks import matrix_segment


def open_member(spec, source_id, *arguments):
    return Harmoniser().member(SourceId(source_id), open_record(spec, *arguments))


def open_dataset(store, name="d", **options):
    return serve(name, DatasetConfig(**options), store, lambda done, total: None).dataset


def segment_of_x(member, store):
    joined = join_matrix(Subject("layer", "X"), [member], False)
    return matrix_segment(member, Packing(joined.name, joined.axis, joined.dtype), store)


def opened(path, **options):
    return open_member(SourceSpec(path=str(path), **options), "id", 8, None, {})


def matrix(member, layer="X"):
    stored = member.layers[layer].matrix
    block = stored.read(np.arange(stored.shape[0]))
    return sparse.csr_matrix(block[::-1], stored.shape).toarray()


def column(member, name):
    return member.column(name, 0, member.n_cells).array.to_pylist()


def cautions(member):
    """The findings that reach a trainer, by subject."""
    found = {}
    for finding in member.source.findings:
        if finding.subject is not None:
            found[tuple(finding.subject)] = found.get(tuple(finding.subject), "") + str(finding)
    return found


def gaps(member):
    """The rows that are refused as unwritten, by subject."""
    return {tuple(one.subject): list(one.rows) for one in member.source.findings if one.code == "unwritten_data"}
