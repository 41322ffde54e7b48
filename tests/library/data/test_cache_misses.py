"""Building what a cache lacks: in batches, once for all processes, and never over a newer value."""

import contextlib
import enum
import pickle

import numpy as np
import pytest

from shmtensor import InvalidRequestError
from shmtensor._items.cache import cache_turns
from shmtensor._items.cache.open_cache import CacheTerms, OpenCache
from shmtensor._units import MIB
from shmtensor.data import SharedCache
from tests.harness import stop


def opened(client, name="c", max_bytes=MIB, when_full="keep"):
    terms = CacheTerms.of(name, max_bytes, when_full, None)
    return OpenCache(terms, None, terms.open(client.connection))


def test_a_batch_builds_only_what_is_missing_or_invalid(client):
    cache = opened(client)
    cache.set(1, [1])
    cache.set(2, ["stale"])
    source = {key: [key] for key in range(5)}
    asked = []

    def build(keys):
        asked.append(keys)
        return [source[key] for key in keys]

    for _ in range(2):
        values = cache.get_or_create_many([3, 1, 2, 3, 4], build, lambda value: value != ["stale"])
        assert values == [[3], [1], [2], [3], [4]]
        for value in values:
            value.append("changed")
        assert all(len(value) == 2 for value in values)
    assert asked == [[3, 2, 4]]
    assert source[3] == [3]
    with pytest.raises(InvalidRequestError, match="one for each"):
        cache.get_or_create_many([7, 8], lambda keys: [0])


@pytest.mark.parametrize("when_full", ["keep", "evict"])
def test_batches_fill_it_to_its_bound(client, when_full):
    cache = opened(client, when_full=when_full)

    def build(keys):
        return [{"ids": [key] * 40} for key in keys]

    for start in range(0, 12_800, 64):
        keys = range(start, start + 64)
        assert cache.get_or_create_many(keys, build) == build(keys)
    held = [key for key in range(12_800) if cache.has(key)]
    assert len(held) > 4000
    assert [cache.get(key, None) for key in held] == build(held)


def test_an_unnamed_cache_reaches_only_its_own_copies(client):
    cache = opened(client, None)
    pickle.loads(pickle.dumps(cache)).set(0, "worker's")
    assert (cache.get(0, None), opened(client, None).get(0, None)) == ("worker's", None)


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize("odd", [True, 1.0, None, 1 << 70, "\udc80", b"x", np.int8(1), (1,), [1]])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_long_list_keeps_the_exact_type_of_each_item(client, kind, odd):
    cache = SharedCache("c", max_bytes=MIB, client=client)
    value = {"a": kind([*range(20), odd, -(1 << 63)]), None: kind([odd] * 20)}
    for _ in range(2):
        assert repr(cache.get_or_create(0, lambda: value)) == repr(value)


@pytest.mark.parametrize("odd", [Colour.RED, bytearray(1), {1}])
def test_a_long_list_hides_no_item_that_would_come_back_changed(client, odd):
    with pytest.raises(InvalidRequestError, match=r"\[20\].*codec"):
        SharedCache("c", max_bytes=MIB, client=client)[0] = [*range(20), odd, 0]


def set_it(cache):
    cache["key"] = "new"


def delete_it(cache):
    with contextlib.suppress(KeyError):
        del cache["key"]


def set_and_delete(cache):
    set_it(cache)
    delete_it(cache)


def set_and_evict(cache):
    set_it(cache)
    for key in range(30):
        cache[key] = bytes(50_000)


@pytest.mark.parametrize(
    "change", [set_it, delete_it, set_and_delete, set_and_evict, SharedCache.clear]
)
def test_a_slow_miss_never_stores_what_has_changed_meanwhile(client, change):
    cache = SharedCache("c", max_bytes=MIB, when_full="evict", client=client)
    other = SharedCache("c", max_bytes=MIB, when_full="evict", client=client)
    assert cache.get_or_create("key", lambda: change(other) or "old") == "old"
    assert cache.get("key") == ("new" if change is set_it else None)
    assert cache.get_or_create("other key", lambda: set_it(other) or 1) == cache["other key"]


@pytest.mark.parametrize("batches", [(1, 1, 1), (16, 16, 16), (1, 10, 32)])
def test_three_jobs_in_the_same_order_build_each_key_about_once(daemon, run, batches):
    code = """
        import time
        cache = shmtensor.data.SharedCache("c", max_bytes="8MiB")._cache
        built = []
        def build(keys):
            built.extend(keys)
            time.sleep(0.002 * len(keys))
            return keys
        say("ready"); pause()
        for start in range(0, 320, {batch}):
            keys = [*range(start, start + {batch})]
            assert cache.get_or_create_many(keys, build) == keys
        say(len(built))
    """
    jobs = [run(daemon, code.format(batch=batch)) for batch in batches]
    assert [job.hear() for job in jobs] == ["ready"] * 3
    for job in jobs:
        job.resume()
    assert 320 <= sum(int(job.hear()) for job in jobs) < 1.3 * 320


@pytest.mark.parametrize("fate", ["stopped", "killed", "stuck"])
def test_a_builder_that_never_finishes_holds_up_no_one(daemon, client, run, monkeypatch, fate):
    code = """
        cache = shmtensor.data.SharedCache("c", max_bytes="1MiB")._cache
        def build(key):
            if key < 50:
                cache.get_or_create(key, lambda: build(key + 1))
            say("building"); pause()
        build(0)
    """
    builder = run(daemon, code)
    assert builder.hear() == "building"
    if fate != "stuck":
        monkeypatch.setattr(cache_turns, "_PATIENCE", 1e6)
    if fate == "stopped":
        stop(builder.pid)
    if fate == "killed":
        builder.kill()
    cache = SharedCache("c", max_bytes=MIB, client=client)
    assert all(cache.get_or_create(key, lambda: 7) == 7 for key in range(50))
    assert len(cache) == 50
    builder.kill()


def test_a_build_may_ask_for_its_own_key(client, monkeypatch):
    monkeypatch.setattr(cache_turns, "_PATIENCE", 1e6)
    cache = SharedCache("c", max_bytes=MIB, client=client)
    assert cache.get_or_create(0, lambda: cache.get_or_create(0, lambda: 1) + 1) == 2
