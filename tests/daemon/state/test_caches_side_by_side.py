"""Caches of several fingerprints under one name."""

import os
import signal

import pytest

from shmtensor import NotFoundError, VersionConflictError
from shmtensor._tree.manifest import Summary
from shmtensor.data import SharedCache
from shmtensord.state.limits import Limits
from shmtensord.state.model import Key, Peer, Terms
from shmtensord.state.store import Store
from shmtensord.state.usage import VERSIONS
from shmtensord.state.versions import MAX_CACHES
from tests.harness import wait_until

PEER = Peer("peer", 0, 1, "python", None, "host")
KEY = Key(0, "c")


def open_cache(client, fingerprint):
    return SharedCache("c", max_bytes="1MiB", fingerprint=fingerprint, client=client)


def add(store, fingerprint, now, held=False, **terms):
    terms = Terms("c", kind="cache", writable=True, fingerprint=fingerprint, **terms)
    draft = store.begin(PEER, fingerprint, terms, now)
    store.finish(draft, b"", Summary(0, 0), now)
    store.commit(draft)
    if not held:
        store.release(PEER, fingerprint, now)
    return draft


def fingerprints(store):
    return [cache.record.terms.fingerprint for cache in store.caches(KEY)]


@pytest.fixture
def store():
    return Store(Limits(max_bytes=1 << 30))


def test_each_is_found_again_even_after_a_crash(daemon, client):
    for fingerprint in "abc":
        open_cache(client, fingerprint)[0] = fingerprint
    assert [open_cache(client, each)[0] for each in "abca"] == [*"abca"]
    os.kill(daemon.pid, signal.SIGKILL)
    assert [open_cache(client, each)[0] for each in "bac"] == [*"bac"]


def test_list_counts_them_all_and_delete_removes_them_all(daemon, client):
    held = open_cache(client, "a")
    held[0] = "a"
    open_cache(client, "b")[0] = "b"
    (row,) = client.list()
    assert row.nbytes == client.stats().used_bytes
    assert row.nbytes == sum(each.nbytes for each in client.list(all=True))
    wait_until(lambda: client.info("c").num_leases == 0)
    with pytest.raises(VersionConflictError):
        client.delete("c", if_idle=0)
    client.delete("c")
    assert held[0] == "a"
    del held
    daemon.wait_until_empty()


def test_the_least_recently_used_gives_way_alone(store):
    first = add(store, "a", 1, evictable=True)
    add(store, "b", 2, evictable=True)
    add(store, "c", 3, evictable=True)
    store.acquire(PEER, "again", first, 4)
    store.release(PEER, "again", 4)
    for left in (["c", "a"], ["a"], []):
        assert store.room.evict(VERSIONS, 1)
        assert fingerprints(store) == left
    with pytest.raises(NotFoundError):
        store.find(KEY)


def test_each_expires_by_itself(store):
    add(store, "a", 1, idle_ttl=5)
    add(store, "b", 2)
    add(store, "c", 3, idle_ttl=10)
    for now, left in [(7, ["c", "b"]), (14, ["b"])]:
        store.expire(now)
        assert fingerprints(store) == left
    assert add(store, "d", 15).record.number == 4


def test_their_number_is_bounded_and_held_ones_go_last(store):
    add(store, "held", 0, held=True)
    for number in range(1, 100):
        add(store, str(number), number)
    assert len(store.versions) == MAX_CACHES
    assert {"held", "99", str(101 - MAX_CACHES)} <= set(fingerprints(store))


def test_those_that_outlast_the_newest_outlive_a_crash_too(daemon, client):
    older = [open_cache(client, fingerprint) for fingerprint in "ab"]
    SharedCache("c", max_bytes="1MiB", fingerprint="brief", idle_ttl=0.01, client=client)
    for cache, value in zip(older, "ab", strict=True):
        cache[0] = value * 100_000  # it grows while it is not the newest
    wait_until(lambda: client.info("c").version == 2)
    del older, cache
    daemon.crash()
    assert [open_cache(client, each)[0][0] for each in "ab"] == [*"ab"]
    assert [entry.state for entry in client.list(all=True)] == ["kept", "current"]
