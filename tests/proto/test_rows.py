import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from cellfeed._arrays import unpack
from cellfeed._memory import Buffers
from cellfeed_proto.errors import Error
from cellfeed_proto.native import address
from cellfeed_proto.rowcodec.decoder import Scaling
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_server.sources.base import CsrRows
from cellfeed_server.store import packing
from cellfeed_server.synthetic import plate

VALUES = {
    "counts": lambda random, n: np.floor(random.pareto(0.8, n) + 1).clip(max=2**24),
    "low counts": lambda random, n: np.where(
        random.random(n) < 0.03, random.choice([16, 255, 256, 65_535], n), random.integers(1, 16, n)
    ),
    "low counts but one": lambda random, n: np.r_[random.choice([65_536, 0.5, -1]), random.integers(1, 16, n)][:n],
    "few": lambda random, n: random.choice([0.25, -3, 1000, 7.5], n),
    "any": lambda random, n: random.normal(0, 1e4, n),
    "edges": lambda random, n: random.choice([1, 255, 256, -1, 254.5], n),
}


def packed(matrix):
    block = CsrRows(matrix.indptr.astype(np.int64), matrix.indices, matrix.data)
    return packing.pack(block, matrix.shape[1], None, matrix.shape[1], matrix.dtype)


def unpacked(records, width, dtype, *scaling):
    addresses, sizes = address(records.data) + records.offsets[:-1], np.diff(records.offsets)
    indptr, columns, values = unpack(addresses, sizes, carrier(dtype), width, carrier(dtype), Buffers(), *scaling)
    return sparse.csr_matrix((values, columns, indptr), (len(sizes), width))


def random_matrix(seed, width, per_row, values, dtype):
    random = np.random.default_rng(seed)
    rows = [np.sort(random.choice(width, min(width, n), replace=False)) for n in (per_row, 0, 1, per_row // 2)]
    data = VALUES[values](random, sum(map(len, rows))).astype(dtype)
    matrix = sparse.csr_matrix((data, np.concatenate(rows), np.cumsum([0, *map(len, rows)])), (4, width))
    matrix.eliminate_zeros()
    return matrix


matrices = st.builds(
    random_matrix,
    st.integers(0, 2**32),
    st.sampled_from([1, 40, 257, 5_000, 65_536, 70_000, 20_000_000]),
    st.sampled_from([2, 17, 300, 4_000, 68_000]),
    st.sampled_from(sorted(VALUES)),
    st.sampled_from(["float32", "float64", "int32", "int64"]),
)


@settings(max_examples=150)
@given(matrices)
def test_packing_is_lossless_and_no_larger_than_csr(matrix):
    records = packed(matrix)
    result = unpacked(records, matrix.shape[1], matrix.dtype)
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(result, part), getattr(matrix, part))
    assert records.offsets[-1] <= matrix.data.nbytes + 4 * matrix.nnz + 8 * matrix.shape[0]
    sums = np.asarray(matrix.astype(np.float64).sum(1)).ravel()
    np.testing.assert_allclose(packing.totals(records, matrix.dtype), sums, rtol=1e-9, atol=1e-6)


@settings(max_examples=60)
@given(matrices, st.booleans())
def test_scaling_while_unpacking_equals_numpy(matrix, log):
    matrix, factors = abs(matrix).astype(np.float32), np.array([0.37, 1, 2, 0 if log else 1e3])
    records, expected = packed(matrix), matrix.astype(np.float64)
    expected.data *= np.repeat(factors, np.diff(matrix.indptr))
    expected = expected.log1p() if log else expected
    expected.eliminate_zeros()
    result = unpacked(records, matrix.shape[1], np.float32, Scaling(factors, log))
    np.testing.assert_array_equal(result.indices, expected.indices)
    np.testing.assert_allclose(result.data, expected.data, rtol=1e-6)


def test_nan_and_infinity_survive():
    values = np.array([np.nan, np.inf, -np.inf, 1e-45] * 200, np.float32)
    matrix = sparse.csr_matrix((values, np.arange(800) * 3, [0, 800]), (1, 2400))
    np.testing.assert_array_equal(unpacked(packed(matrix), 2400, "float32").data, values)


def test_counts_take_at_most_1_6_bytes_a_non_zero():
    matrix = plate(0, 200, 60_530, 1_600).X
    assert packed(matrix).offsets[-1] / matrix.nnz <= 1.6


@settings(max_examples=400)
@given(matrices.filter(lambda matrix: matrix.nnz < 10_000), st.integers(0, 2**32))
def test_a_damaged_row_is_refused_or_stays_in_bounds(matrix, seed):
    records, random = packed(matrix), np.random.default_rng(seed)
    size = int(records.offsets[-1])
    for place in [*random.integers(0, min(size, 8) or 1, 1), *random.integers(0, size or 1, 3)]:
        records.data[place] = random.integers(256)
    try:
        result = unpacked(records, matrix.shape[1], matrix.dtype)
    except Error:
        return
    result.check_format(full_check=True)
    assert result.has_canonical_format


@pytest.mark.parametrize("index", [-1, 10, 2**32 + 3])
def test_a_gene_index_out_of_range_is_refused(index):
    with pytest.raises(Error, match="gene index"):
        packing.pack(CsrRows(np.array([0, 2]), np.array([1, index]), np.ones(2, np.float32)), 10, None, 10, "float32")
