"""The work of a request does not grow with the number of entries. We count lines, not seconds."""

import sys

import pytest

from shmtensor._tree.manifest import Summary
from shmtensord.state import reports
from shmtensord.state.limits import Limits
from shmtensord.state.model import Key, Peer, Segment, Terms
from shmtensord.state.store import Store

PEER = Peer("peer", 0, 1, "", None, "")


def lines_run_by(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return count


def put(store, name, now, **terms):
    draft = store.begin(PEER, name, Terms(name, **terms), now)
    store.add_segments(draft, [Segment(name, 8, "file_descriptor")])
    store.finish(draft, b"", Summary(0, 0), now)
    store.commit(draft)
    store.release(PEER, name, now)


def costs(count, limits):
    """The older half cannot be evicted, so a search from the oldest would have to pass them."""
    store = Store(limits)
    for number in range(count):
        put(store, str(number), number, evictable=number >= count // 2, idle_ttl=9999)
    store.expire(9998)

    def get():
        store.acquire(PEER, "lease", store.find(Key(0, str(count - 1))), count)
        store.release(PEER, "lease", count)

    steps = {
        "evict": lambda: put(store, "new", count),
        "get": get,
        "expire none": lambda: store.expire(9998.5),
        "expire one": lambda: store.expire(9999),
        "stats": lambda: reports.stats(store, 0, 0, True),
        "delete": lambda: store.delete(Key(0, "7")),
    }
    found = {name: lines_run_by(step) for name, step in steps.items()}
    gone = {str(number) for number in range(count)} - {key.name for key in store.current}
    assert gone == {"0", "7", str(count // 2)}
    return found


@pytest.mark.parametrize(
    "limits_for",
    [
        lambda count: Limits(8 * count),
        lambda count: Limits(1 << 30, max_entries=count),
    ],
    ids=["max_bytes", "max_entries"],
)
def test_each_request_runs_as_many_lines_among_2000_entries_as_among_20(limits_for):
    assert costs(2000, limits_for(2000)) == costs(20, limits_for(20))
