"""The memory policy, with no files and no threads."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cellfeed_server.store import policy
from cellfeed_server.store.policy import Demand, Place, Room

MIB = 1 << 20
SIZES = st.integers(0, 3_000)


@st.composite
def demands(draw):
    pages = draw(st.lists(st.tuples(st.integers(1, 400), st.floats(0, 1), st.booleans()), max_size=12))
    sizes, shares, on_disk = (np.array([page[i] for page in pages], kind) for i, kind in enumerate((int, float, bool)))
    return Demand(sizes, sizes * shares, on_disk, int(sizes.sum()) + draw(SIZES))


rooms = st.builds(Room, st.integers(-100, 3_000), SIZES, SIZES, SIZES, SIZES)


def ten_pages(on_disk=0, uncached=10_000):
    """Of 100 bytes, of which the window wants a tenth."""
    return Demand(np.full(10, 100), np.full(10, 10), np.arange(10) < on_disk, uncached)


def counts(places):
    return [int((places == place).sum()) for place in (Place.RAM, Place.DISK, Place.WINDOW)]


def test_data_that_fits_is_cached_whole():
    assert counts(policy.place(ten_pages(uncached=1_000), Room(1_000, 0, 0, 0, 0))) == [10, 0, 0]


def test_otherwise_room_is_left_for_two_windows():
    assert counts(policy.place(ten_pages(), Room(1_000, 0, 400, 0, 0))) == [8, 0, 2]


def test_ram_goes_first_to_pages_that_the_disk_cannot_hold():
    places = policy.place(ten_pages(on_disk=5), Room(400, 230, 400, 0, 0))
    assert places.tolist() == [Place.DISK] * 7 + [Place.RAM] * 3


def test_a_window_past_its_limit_is_refused_unless_the_disk_holds_it():
    assert policy.place(ten_pages(), Room(0, 0, 99, 0, 0)) is None
    assert counts(policy.place(ten_pages(on_disk=10), Room(0, 0, 0, 0, 0))) == [0, 10, 0]


@given(demands(), rooms)
def test_a_placement_stays_within_every_room(demand, room):
    places = policy.place(demand, room)
    if places is None:
        assert demand.wanted_bytes[~demand.on_disk].sum() > room.window_limit
        return
    assert demand.page_bytes[places == Place.RAM].sum() <= max(room.free, 0)
    assert demand.page_bytes[(places == Place.DISK) & ~demand.on_disk].sum() <= room.disk
    assert int(demand.wanted_bytes[places == Place.WINDOW].sum()) <= room.window_limit
    assert not (demand.on_disk & (places == Place.WINDOW)).any()


@given(demands(), rooms, SIZES)
def test_more_memory_never_caches_less(demand, room, more):
    less, larger = (policy.place(demand, room._replace(free=free)) for free in (room.free, room.free + more))
    assert less is None or ((less == Place.RAM) <= (larger == Place.RAM)).all()


@given(demands(), rooms)
def test_with_the_room_that_it_wants_every_page_is_cached(demand, room):
    places = policy.place(demand, room._replace(free=policy.room_wanted(demand, room)))
    assert places is None or (places == Place.RAM).all()


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 9)), max_size=20), st.integers(0, 600), st.integers(0, 9))
def test_victims_are_the_longest_unused_and_no_more_than_needed(pages, wanted, used_before):
    sizes, last_used = np.array(pages, int).reshape(-1, 2).T
    chosen = policy.victims(sizes, last_used, wanted, used_before)
    spared = np.setdiff1d(np.flatnonzero((sizes > 0) & (last_used <= used_before)), chosen)
    assert (sizes[chosen] > 0).all() and (last_used[chosen] <= used_before).all()
    assert sizes[chosen].sum() >= wanted or not len(spared)
    assert not len(chosen) or sizes[chosen[:-1]].sum() < wanted
    assert last_used[chosen].max(initial=0) <= last_used[spared].min(initial=9)


def test_pages_go_stale_after_some_passes_of_every_user_or_with_no_user():
    assert policy.stale_before(rows_asked=2_000, track_rows=1_000, users=1) < 0
    assert policy.stale_before(rows_asked=9_000, track_rows=1_000, users=2) == 4_000
    assert policy.stale_before(rows_asked=50, track_rows=1_000, users=0) == 50


@given(st.integers(MIB, 1 << 40), st.integers(1, 1_024))
def test_frames_take_at_most_half_of_the_budget(budget, streams):
    held = 0
    for arrived in range(1, streams + 1):  # Each keeps the share that it began with, as a stalled stream does.
        held += policy.frame_room(budget, arrived, held)
    assert held <= budget / 2
    assert streams * policy.frame_room(budget, streams, 0) <= budget / 2


def test_the_forecast_halves_windows_to_fit_and_caches_the_rest():
    assert policy.forecast(1_600 * MIB, 0, 1_000 * MIB, 65_536, 2_048) == (65_536, 1)
    assert policy.forecast(16 * MIB, 1_000 * MIB, 1_000 * MIB, 65_536, 2_048) == (65_536, 1)
    # 6.4 MiB hold 2,048 rows of 2 KiB. Frames take 1 MiB, and two windows 8.
    assert policy.forecast(16 * MIB, 0, 70 * MIB, 65_536, 2_048) == (2_048, 7 / 70)
