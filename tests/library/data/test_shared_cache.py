import os
import pickle
import random
import signal

import numpy as np
import pytest
import torch

from shmtensor import InvalidRequestError, OutOfSpaceError
from shmtensor._items import items
from shmtensor._units import KIB, MIB
from shmtensor.data import SharedCache
from tests.harness import stop

POLICIES = ["keep", "evict"]


def pages_of(cache):
    return os.fstat(cache._cache.file().handle.fd).st_blocks * 512


def test_it_is_a_mapping_that_gives_copies(daemon, client):
    cache, keys = SharedCache("c", max_bytes="1MiB", client=client), [1, "1", b"1", -1, "", 1 << 70]
    for number, key in enumerate(keys):
        cache[key] = {"x": torch.full((3,), number), "key": key}
    cache[np.int64(1)]["x"].add_(9)
    assert [(cache[key]["x"][0], cache[key]["key"]) for key in keys] == [*enumerate(keys)]
    cache[1] = None
    assert (cache[1], 1 in cache, 2 in cache, cache.get(2, "no"), len(cache)) == (
        None,
        1,
        0,
        "no",
        6,
    )
    assert [cache.get_or_create(2, lambda: n) for n in (7, 8)] == [7, 7]  # noqa: B023
    with pytest.raises(KeyError):
        cache[3]
    assert (cache.stats().hits, cache.stats().misses) == (15, 3)
    assert "cache, 83% hits" in daemon.ctl("list").stdout
    assert "cache, 83% hits" in daemon.ctl("top", "--once").stdout
    del cache
    client.delete("c")
    daemon.wait_until_empty()


def test_bad_input_is_refused_and_loses_nothing(client):
    client.put("weights", 1)
    for name, options, cure in [
        ("weights", {}, "is a tree"),
        ("c", {"max_bytes": 100}, "64KiB"),
        ("c", {"max_bytes": 1e9}, "8GiB"),
        ("c", {"when_full": "lru"}, "'evict'"),
    ]:
        with pytest.raises(InvalidRequestError, match=cure):
            SharedCache(name, **{"max_bytes": MIB} | options, client=client)
    cache = SharedCache("c", max_bytes=MIB, when_full="evict", client=client)
    cache[0] = 1
    with pytest.raises(InvalidRequestError, match="make a str"):
        cache[1.5] = 1
    with pytest.raises(InvalidRequestError, match="codec=pickle"):
        cache[0] = {1}
    with pytest.raises(OutOfSpaceError, match="raise max_bytes"):
        cache[1] = np.ones(MIB)
    assert cache.get_or_create(1, lambda: np.ones(MIB)).all()
    assert (client.get("weights"), cache[0], len(cache)) == (1, 1, 1)


def test_another_fingerprint_never_sees_old_values(client):
    old = SharedCache("c", max_bytes=MIB, fingerprint={"size": 1}, client=client)
    old[0] = "old"
    assert SharedCache("c", max_bytes="1MiB", fingerprint={"size": 1}, client=client)[0] == "old"
    for fingerprint in ({"size": 2}, None):
        new = SharedCache("c", max_bytes=MIB, fingerprint=fingerprint, client=client)
        assert 0 not in new
        new[0] = "new"
    assert (pickle.loads(pickle.dumps(old))[0], new[0]) == ("old", "new")


@pytest.mark.parametrize("when_full", POLICIES)
@pytest.mark.parametrize(
    ("nbytes", "count"), [(100 * KIB, 200), pytest.param(8, 120_000, marks=pytest.mark.slow)]
)
def test_it_takes_memory_as_it_fills_and_never_passes_its_bound(client, when_full, nbytes, count):
    cache = SharedCache("c", max_bytes="6MiB", when_full=when_full, client=client)
    assert max(client.stats().used_bytes, pages_of(cache)) < 64 * KIB
    for key in range(count):
        cache[key] = np.full(nbytes // 8, key)
    assert 5 * MIB < pages_of(cache) <= client.stats().used_bytes <= 6 * MIB
    held = [key for key in range(count) if key in cache]
    assert len(held) == len(cache) > 3 * MIB // (nbytes + 80)
    assert all((cache[key] == key).all() for key in held)
    assert (0 in cache, count - 1 in cache) == (when_full == "keep", when_full == "evict")


def test_a_full_cache_never_gives_the_value_that_was_overwritten(client):
    cache = SharedCache("c", max_bytes="128KiB", client=client)
    for key in range(9):
        cache[key] = np.zeros(40 * KIB, np.uint8)
    cache[0] = np.ones(40 * KIB, np.uint8)
    cache["small"] = 1
    assert (cache.get(0), len(cache), cache["small"]) == (None, 2, 1)


@pytest.mark.parametrize("when_full", POLICIES)
def test_stopped_and_killed_writers_block_nobody_and_tear_nothing(daemon, client, run, when_full):
    options = {"max_bytes": "1MiB" if when_full == "evict" else "400MiB", "when_full": when_full}
    code = f"""
        import random
        cache = shmtensor.data.SharedCache("c", **{options})
        say("ready")
        while True:
            key, fill = random.randrange(20), random.randrange(1 << 30)
            cache[key] = key, fill, np.full(random.randrange(1, 9000), fill)
    """
    cache, hits = SharedCache("c", **options, client=client), 0

    def read(count):
        for key in random.choices(range(20), k=count):
            if found := cache.get(key):
                assert found[0] == key
                assert (found[2] == found[1]).all()
                yield 1

    writers = [run(daemon, code) for _ in range(3)]
    assert [writer.hear() for writer in writers] == ["ready"] * 3
    for _ in range(20):
        for writer in writers:
            stop(writer.pid)
        for fill in range(30):  # more than a lap of the ring
            cache[fill % 20] = fill % 20, fill, np.full(5000, fill)
        assert when_full == "keep" or cache[9][1] == 29
        for writer in writers:
            os.kill(writer.pid, signal.SIGCONT)
        hits += sum(read(100))
    for writer in writers:
        writer.kill()
    assert hits + sum(read(100)) > 200


def test_concurrent_writers_lose_no_key(daemon, client, run):
    code = """
        cache = shmtensor.data.SharedCache("c", max_bytes="64MiB")
        say("ready"); pause()
        for key in range({}, 30000, 2): cache[key] = key
    """
    writers = [run(daemon, code.format(first)) for first in (0, 0, 1)]
    assert [writer.hear() for writer in writers] == ["ready"] * 3
    for writer in writers:
        writer.resume()
    for writer in writers:
        writer.finish()
    cache = SharedCache("c", max_bytes="64MiB", client=client)
    assert len(cache) == 30000
    assert all(cache[key] == key for key in range(30000))


def test_it_survives_a_crash_and_a_hit_needs_no_daemon(daemon, client):
    cache = SharedCache("c", max_bytes="64MiB", client=client)
    for key in range(10):
        cache[key] = np.full(MIB, key, np.uint8)
    used = client.stats().used_bytes
    daemon.crash()
    assert client.stats().used_bytes == used
    again = SharedCache("c", max_bytes="64MiB", client=client)
    for key in range(10, 20):
        (cache if key % 2 else again)[key] = np.full(MIB, key, np.uint8)
    daemon.kill()
    assert all((again[key] == key).all() for key in range(20))


def test_a_ring_larger_than_the_quota_leaves_room_for_others(start_daemon):
    with start_daemon("--max-bytes", "32MiB").connect() as client:
        ring = SharedCache("ring", max_bytes="8GiB", when_full="evict", client=client)
        for key in range(200):
            ring[key] = np.ones(256 * KIB, np.uint8)
        assert (0 in ring, 199 in ring) == (False, True)
        client.put("batch", np.ones(7 * MIB, np.uint8))


def test_a_small_cache_holds_many_small_values(client):
    cache = SharedCache("c", max_bytes="1MiB", client=client)
    for key in range(10_000):
        cache[key] = key
    del cache[5]
    assert (len(cache), cache.get(5)) == (9_999, None)


@pytest.mark.parametrize("copy", [bytearray(3), np.zeros(3, np.uint8)])
def test_a_value_that_is_cut_short_is_refused(copy):
    with pytest.raises(InvalidRequestError, match="malformed"):
        items.read(copy, None)
