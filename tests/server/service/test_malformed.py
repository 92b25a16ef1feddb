"""Malformed requests to a real server, and malformed frames to a real client."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cellfeed
from cellfeed_proto import limits
from cellfeed_proto.v1 import feed_pb2 as pb
from tests.support import Server, assert_rows, whole

NUMBERS = st.sampled_from([0, 1, 2, 3, 64, 1003, 2**22 + 1, 2**31, 2**32 - 1]) | st.integers(0, 9)
WORDS = st.sampled_from(
    ["", "X", "spliced", "kind", "depth", "age", "note", "dna", "pca", "feed_total", "feed_name", "g00001", "a", "../x"]
)
FILTERS = st.sampled_from(["", "depth > 500", "kind == 'T'", "note == None", "kind > 3", "(", "age"])
REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION")
SOURCES = st.sampled_from(["part0.h5ad", "part1.h5ad", "part2.h5ad", "", "part9.h5ad"])


def messages(descriptor, named, within=()):
    """Any message of a type, with values that come close to making sense. One that holds its like does so once.

    `named` has the values of some fields, by name.
    """
    if within.count(descriptor) > 1:
        return st.just({})

    def values(field):
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            return st.dictionaries(WORDS, values(field.message_type.fields_by_name["value"]), max_size=2)
        if field.message_type is not None:
            one = messages(field.message_type, named, (*within, descriptor))
        elif field.name in named:
            one = named[field.name]
        else:
            one = {
                field.TYPE_STRING: WORDS,
                field.TYPE_BOOL: st.booleans(),
                field.TYPE_DOUBLE: st.sampled_from([0, 0.5, 1, -1, float("nan"), float("inf")]),
                field.TYPE_BYTES: st.binary(max_size=9)
                | st.lists(st.integers(-1, 1003)).map(lambda x: np.int64(x).tobytes()),
                field.TYPE_UINT64: NUMBERS | st.sampled_from([2**62, 2**64 - 1]),
                field.TYPE_ENUM: st.integers(0, 3),
            }.get(field.type, NUMBERS)
        return st.lists(one, max_size=2) if field.is_repeated else one

    return st.fixed_dictionaries({}, optional={field.name: values(field) for field in descriptor.fields})


SOUND = pb.StreamRequest(
    query=pb.Query(
        layer="X",
        obs=["kind", "age"],
        text=["dna"],
        obsm=["pca"],
        order=pb.Order(sequential={}),
        allow=["missing_numbers"],
    ),
    runs=[{"start": 0, "size": 40, "stride": 40, "count": 1}],
)


@pytest.fixture(scope="module")
def channel(atlas):
    with Server(atlas.folder, memory="64MiB") as server, grpc.insecure_channel(server.address) as opened:
        yield opened
        assert_rows([whole(server.address)[1]], atlas.cells.X)


@pytest.fixture(scope="module")
def prepared(channel):
    replies = ask(channel, "Prepare", pb.PrepareRequest(query=SOUND.query).SerializeToString(), most=None)
    return pb.PrepareResponse.FromString(replies[-1]).prepared


@pytest.fixture(scope="module")
def named(prepared):
    """For the fields that random values would never get past: true ones, and ones that are nearly so."""

    def whole_or_cut(value):
        return st.just(value) | st.integers(0, len(value)).map(lambda size: value[:size]) | st.just(value[::-1])

    return {
        "where": FILTERS,
        "dataset": st.just(""),
        "sources": SOURCES,
        "kept_sources": SOURCES,
        "kept_marks": whole_or_cut(prepared.source_marks),
        "numberings": whole_or_cut(prepared.numbering),
        "paging": whole_or_cut(prepared.paging),
        "ceilings": st.builds(np.full, st.sampled_from([1, 300, 900]), st.floats()).map(np.ndarray.tobytes),
    }


def ask(channel, method, data, most=3):
    """The first replies, or the text of a refusal."""
    call = channel.unary_stream(f"/cellfeed.v1.Feed/{method}")(data, timeout=60)
    try:
        return list(islice(call, most))
    except grpc.RpcError as error:
        # A part that this replica cannot take is the one thing worth asking of another.
        assert error.code().name in REFUSALS or "cannot take a part" in error.details(), error
        return error.details()
    finally:
        call.cancel()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["Stream", "Prepare", "Fetch", "Warm", "Sum", "Overlap", "Meet", "Report"])
@settings(max_examples=250)
@given(data=st.data())
def test_a_malformed_request_gets_an_answer_or_a_refusal(channel, named, method, data):
    kind = getattr(pb, f"{method}Request")
    queries = [field.name for field in kind.DESCRIPTOR.fields if field.message_type is pb.Query.DESCRIPTOR]
    request = kind(**dict.fromkeys(queries, SOUND.query))
    # One part at a time, so that the request gets past the checks on the others.
    path = data.draw(st.sampled_from(["", *(name + part for name in queries for part in ("", ".order", ".selection"))]))
    target = request
    for name in filter(None, path.split(".")):
        target = getattr(target, name)
    target.MergeFrom(type(target)(**data.draw(messages(target.DESCRIPTOR, named))))
    if method == "Stream" and not request.runs:
        request.runs.extend(SOUND.runs)
    ask(channel, method, request.SerializeToString() + data.draw(st.just(b"") | st.just(b"") | st.binary(max_size=6)))


@pytest.mark.parametrize(
    "change",
    [
        {"runs": [{"start": 99, "size": limits.BATCH_SIZE + 1, "count": 1}]},
        {"query": {"order": {"shuffle": {"block_size": 1, "window": limits.WINDOW + 1}}}},
        {"query": {"selection": {"where": " " * limits.FILTER_CHARS + "age"}}},
        {"query": {"selection": {"where": "not " * (limits.FILTER_DEPTH + 1) + "age"}}},
        {"query": {"obs": ["kind"] * (limits.FIELDS + 1)}},
        {"part": {"count": limits.REPLICAS + 1}},
    ],
)
def test_a_request_past_a_limit_is_refused(channel, change):
    assert "past the limit" in ask(
        channel, "Stream", SOUND.SerializeToString() + pb.StreamRequest(**change).SerializeToString()
    )


@pytest.mark.parametrize("method", ["Prepare", "Stream", "Fetch", "Warm", "Sum", "Overlap"])
@pytest.mark.parametrize(
    "change",
    [
        {"selection": {"sources": ["part9.h5ad"]}},
        {"selection": {"sources": [""]}},
        {"kept_sources": ["part9.h5ad"]},
        {"kept_sources": ["part0.h5ad", "part0.h5ad"]},
        {"kept_sources": ["part0.h5ad"], "kept_marks": b"abc"},
        {"kept_sources": ["part0.h5ad"], "selection": {"sources": ["part2.h5ad"]}},
    ],
)
def test_every_call_refuses_sources_that_make_no_sense(channel, method, change):
    def is_refused(query):
        query.MergeFrom(SOUND.query)
        fields = {"Stream": {"query": query, "runs": SOUND.runs}, "Overlap": {"one": SOUND.query, "other": query}}
        request = getattr(pb, f"{method}Request")(**fields.get(method, {"query": query}))
        return isinstance(ask(channel, method, request.SerializeToString(), most=None), str)

    assert is_refused(pb.Query(**change))
    assert not is_refused(pb.Query(kept_sources=["part0.h5ad", "part2.h5ad"], selection={"sources": ["part2.h5ad"]}))


@pytest.mark.parametrize("numbering", ["", "x", "-1:", "9" * 5_000])
def test_rows_of_a_numbering_that_makes_no_sense_are_refused(channel, numbering):
    query = pb.Query(selection={"rows": np.int64([3]).tobytes()}, numberings=[numbering])
    query.MergeFrom(SOUND.query)
    assert "renumbered_rows" in ask(channel, "Sum", pb.SumRequest(query=query).SerializeToString(), most=None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"query": {}}, "layer"),
        ({"query": {"layer": "X", "labels": ["note"]}}, "no 'note' to group by"),
        ({"target_sum": -1}, "finite target_sum"),
        ({"target_sum": float("nan")}, "finite target_sum"),
        ({"ceilings": b"abc"}, "ceilings does not fit"),
        ({"ceilings": bytes(8 * 300), "first_group": 2**64 - 1}, "ceilings does not fit"),
        ({"digests": {"data": "0"}}, "has changed"),
        ({"part": {"count": limits.REPLICAS + 1}}, "past the limit"),
    ],
)
def test_sums_that_make_no_sense_are_refused(channel, change, cause):
    request = pb.SumRequest(**{"query": {"layer": "X"}, **change})
    request.query.order.CopyFrom(SOUND.query.order)
    assert cause in ask(channel, "Sum", request.SerializeToString(), most=None)


@pytest.mark.slow
def test_a_damaged_frame_gives_an_error_or_a_valid_batch(channel):
    replies = {}

    class Tampering(grpc.GenericRpcHandler):
        def service(self, details):
            method = details.method.rpartition("/")[2]

            def answer(request, context):
                if method not in replies:
                    replies[method] = list(channel.unary_stream(details.method)(request))
                return iter(replies[method])

            return grpc.unary_stream_rpc_method_handler(answer)

    relay = grpc.server(ThreadPoolExecutor(1), [Tampering()])
    address = f"127.0.0.1:{relay.add_insecure_port('127.0.0.1:0')}"
    relay.start()
    try:
        options = {"obs": ["kind", "age", cellfeed.Text("dna")], "obsm": ["pca"], "layout": "scipy", "batch_size": 40}
        options["allow"] = ["missing_numbers"]
        cells = cellfeed.RemoteDataset(cellfeed.Connection(address, retry_for=0, prefetch=0), **options)
        cells.batch_at(0, 0)
        sound, random, refused = np.frombuffer(max(replies["Stream"], key=len), np.uint8), np.random.default_rng(0), 0
        for attempt in range(1_500):
            damaged = sound.copy()
            damaged[random.integers(0, len(sound), 2)] = random.integers(0, 256, 2)
            replies["Stream"] = [damaged[: random.integers(len(sound)) if attempt % 20 == 0 else None].tobytes()]
            try:
                batch = cells.batch_at(0, 0)
            except cellfeed.Error:
                refused += 1
                continue
            batch["X"].check_format(full_check=True)
            assert batch["X"].shape == (40, 300) and batch["index"].max() < 1003 and batch["obs"]["kind"].max() < 3
        assert refused > 300
    finally:
        relay.stop(None).wait()
