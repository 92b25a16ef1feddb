"""Sources opened in this process, which is far quicker than a server."""

import numpy as np
from scipy import sparse

from cellfeed_server.catalog.opening import open_member
from cellfeed_server.config.options import SourceSpec


def opened(path, **options):
    return open_member(SourceSpec(path=str(path), **options), "id", 8, None, {})


def matrix(member, layer="X"):
    stored = member.views[layer].matrix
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
