"""Seeded mutations of what cellfeed's own parsers read. `make fuzz` runs a hundred times as many.

Each mutant gives a cellfeed error or, where a plain reader can read it, that reader's result.
"""

import os
import random
import zlib
from contextlib import suppress

import h5py
import numpy as np
import pyarrow as pa
import pytest

from cellfeed._arrays import unpack
from cellfeed._memory import Buffers
from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.native import address
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.naming import naming
from cellfeed_server.query.filters import Filter
from cellfeed_server.sources.base import CsrRows
from cellfeed_server.sources.formats.hdf5 import direct
from cellfeed_server.sources.formats.matrix_market.matrix import MarketMatrix, read_header
from cellfeed_server.sources.storage.ranged import LocalFile
from cellfeed_server.store import packing
from cellfeed_server.store.store import Store
from cellfeed_server.work import Work
from tests.server.sources.opened import matrix, opened, segment_of_x
from tests.support import counts, make_cells

SCALE = int(os.environ.get("CELLFEED_FUZZ", "1"))
pytestmark = pytest.mark.timeout(300 * SCALE)


def mutants(data, count, words=(), within=None):
    """With no `words`, each keeps its length."""
    for seed in range(count * SCALE):
        chance, changed = random.Random(seed), bytearray(data)
        for _ in range(chance.choice([1, 1, 2, 5])):
            place = chance.randrange(*within or (len(changed),))
            if words and chance.random() < 0.8:
                changed[place : place + chance.randrange(3)] = chance.choice(words)
            else:
                changed[place] = chance.choice([0, 255, changed[place] ^ 1 << chance.randrange(8)])
        yield bytes(changed)


def plain_market(text):
    sizes, *entries = (line.split() for line in text.split(b"\n")[1:] if line.strip() and line.strip()[:1] != b"%")
    genes, cells, count = map(int, sizes)
    assert len(entries) == count
    found = {}
    for gene, cell, value in (map(float, entry) for entry in entries):
        assert 1 <= gene <= genes and 1 <= cell <= cells
        found[cell - 1, gene - 1] = found.get((cell - 1, gene - 1), 0) + value
    return found


def test_matrix_market(tmp_path):
    cells = counts(9, 12, density=0.3).tocoo()
    lines = "".join(f"{g + 1} {c + 1} {int(v)}\n" for c, g, v in zip(cells.row, cells.col, cells.data, strict=True))
    text = f"%%MatrixMarket matrix coordinate integer general\n%\n12 9 {cells.nnz}\n{lines}".encode()
    words = [b"", b" ", b"\t", b"\n", b"\r\n", b"0", b"7", b"-", b"+", b".", b"e2", b"%", b"nan", b"9" * 20, b","]
    accepted = 0
    for mutant in mutants(text, 1_500, words):
        (tmp_path / "a.mtx").write_bytes(mutant)
        found = {}
        try:
            file = LocalFile(str(tmp_path / "a.mtx"))
            for part in MarketMatrix(file, read_header(file), 1).entries():
                for cell, gene, value in zip(*(array.tolist() for array in part), strict=True):
                    found[cell, gene] = found.get((cell, gene), 0) + value
        except Error:
            continue
        assert found == plain_market(mutant), mutant
        accepted += 1
    assert accepted > 100


@pytest.mark.parametrize("shuffle", [False, True])
def test_hdf5_chunks(tmp_path, shuffle):
    path, cells = tmp_path / "a.h5ad", make_cells(200, density=0.3)
    cells.write_h5ad(path)
    with h5py.File(path, "r+") as file:
        for name in ("data", "indices"):
            values = file["X"].pop(name)[:]
            stored = file["X"].create_dataset(name, data=values, chunks=(256,), compression="gzip", shuffle=shuffle)
        chunk = stored.id.get_chunk_info(7)
    sound, refused = path.read_bytes(), 0
    for mutant in mutants(sound, 30, within=(chunk.byte_offset, chunk.byte_offset + chunk.size)):
        path.write_bytes(mutant)
        try:
            records = segment_of_x(opened(path), Store(1 << 20)).read(np.arange(200))
        except Error:
            refused += 1
            continue
        assert zlib.decompress(mutant[chunk.byte_offset :]) == zlib.decompress(sound[chunk.byte_offset :])
        np.testing.assert_array_equal(packing.unpack(records, 60, np.dtype("f4"))[1], cells.X.indices)
    assert refused > 20


def plain_heap(data, pointers):
    strings = []
    for size, heap, wanted in pointers.tolist():
        objects, place = {}, heap + 16
        end = heap + int.from_bytes(data[heap + 8 : heap + 16], "little")
        while place + 16 <= end and (number := int.from_bytes(data[place : place + 2], "little")):
            length = int.from_bytes(data[place + 8 : place + 16], "little")
            if length > end - place - 16:
                break
            objects[number] = data[place + 16 : place + 16 + length]
            place += 16 + -(-length // 8) * 8
        strings.append(objects[wanted].decode() if size else "")
    return strings


def test_the_hdf5_heap(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        start = file.create_dataset("a", data=[f"cellule n° {number}" for number in range(40)]).id.get_offset()
    sound, accepted = (tmp_path / "a.h5").read_bytes(), 0
    heap = sound.index(b"GCOL")
    for within in ((heap, heap + 1_400), (start, start + 40 * 16)):
        for mutant in mutants(sound, 500, within=within):
            (tmp_path / "a.h5").write_bytes(mutant)
            pointers = np.frombuffer(mutant, direct.STRING_POINTER, 40, start).copy()
            with open(tmp_path / "a.h5", "rb") as file:
                strings = direct.read_strings(file.fileno(), len(mutant), pointers)
            if strings is not None:
                assert strings.to_pylist() == plain_heap(mutant, pointers)
                accepted += 1
    assert accepted > 50


def test_a_whole_h5ad(tmp_path, monkeypatch):
    """Nothing shows most damage to it, so the test is that this process lives, and every failure names the file."""
    monkeypatch.setattr(limits, "LIBRARY_SECONDS", 1)
    make_cells(20, genes=10).write_h5ad(tmp_path / "sound.h5ad", compression="gzip")
    outcomes = set()
    for mutant in mutants((tmp_path / "sound.h5ad").read_bytes(), 100):
        (tmp_path / "a.h5ad").write_bytes(mutant)
        try:
            member = opened(tmp_path / "a.h5ad")
            for name in (None, *member.columns):
                member.column(name, 0, member.n_cells)
            with naming("id"):
                outcomes.add(matrix(member).shape == (20, 10))
        except Error as error:
            assert str(error).startswith((str(tmp_path / "a.h5ad"), "id: "))
            outcomes.add("refused")
    assert {True, "refused"} <= outcomes


@pytest.mark.parametrize(("width", "density"), [(40, 0.9), (3_000, 0.05), (300_000, 0.0002)])
def test_packed_rows(width, density):
    row = counts(1, width, density=density)
    records = packing.pack(CsrRows(row.indptr.astype(np.int64), row.indices, row.data), width, None, width, row.dtype)
    refused = 0
    for mutant in mutants(records.data[: records.offsets[-1]].tobytes(), 500, words=[b"", b"\0", b"\xff\xff", b"\x80"]):
        data = np.frombuffer(mutant + bytes(64), np.uint8)
        try:
            found = unpack(np.array([address(data)]), np.array([len(mutant)]), "float32", width, "float32", Buffers())
        except Error:
            refused += 1
            continue
        assert found.indptr.tolist() == [0, len(found.columns)]
        assert ((found.columns >= 0) & (found.columns < width)).all() and (np.diff(found.columns) > 0).all()
    assert refused > 50


def test_filters():
    numbers, labels = np.arange(12), np.array(["a", "b", "c"])[np.arange(12) % 3]
    columns = {"n": JoinedColumn(numbers), "k": JoinedColumn(numbers % 3, pa.array(["a", "b", "c"], pa.large_string()))}
    text = b"(n > 2 and k != 'b') or not (k in ['a', 'c'] and 1 <= n < 9)"
    words = [b"", b" ", b"(", b")", b"not ", b" or ", b"-", b"1", b".5", b"=", b"<", b"'", b",", b"n", b"\n", b"#"]
    compared = 0
    for mutant in (one.decode(errors="replace") for one in mutants(text, 2_000, words)):
        try:
            test = Filter(mutant)
            if test.columns.keys() - columns.keys():
                continue
            passing = test.apply(columns, 12, Work()).passing
        except Error:
            continue
        # Python itself is the plain reader, but that it takes a bare number for true.
        cells = [{"n": int(n), "k": str(k)} for n, k in zip(numbers, labels, strict=True)]
        with suppress(TypeError):
            if all(values != [True] or how for _, how, values in test._terms):
                assert passing.tolist() == [bool(eval(f"(\n{mutant}\n)", {}, cell)) for cell in cells], mutant
                compared += 1
    assert compared > 100
