"""Clearing a cache, changing its bound, its growth under pressure, and its giving way."""

import contextlib
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest

from shmtensor import InvalidRequestError, OutOfSpaceError
from shmtensor._items.cache import cache_layout
from shmtensor._units import KIB, MIB
from shmtensor.data import SharedCache
from tests.harness import stop, wait_until, with_small_tmpfs

POLICIES = ["keep", "evict"]


def fill(cache, keys, nbytes=50 * KIB):
    for key in keys:
        cache[key] = np.full(nbytes // 8, key)


def held(cache, keys):
    """The keys that have a value. Each must have its own."""
    found = {key: cache.get(key) for key in keys}
    assert all((value == key).all() for key, value in found.items() if value is not None)
    return {key for key, value in found.items() if value is not None}


def pages_of(cache):
    return os.fstat(cache._cache.file().handle.fd).st_blocks * 512


@pytest.mark.parametrize("when_full", POLICIES)
@pytest.mark.parametrize(("nbytes", "count"), [(50 * KIB, 100), (8, 15_000)])
def test_a_clear_is_seen_by_all_and_frees_its_room(client, when_full, nbytes, count):
    cache = SharedCache("c", max_bytes="1MiB", when_full=when_full, client=client)
    other = SharedCache("c", max_bytes="1MiB", when_full=when_full, client=client)
    for _ in range(2):
        fill(cache, range(count), nbytes)
        assert len(other) == len(held(other, range(count))) > 15
        other.clear()
        assert len(cache) == 0
        assert not held(cache, range(count))
        assert not any(key in cache for key in range(count))
        assert max(client.stats().used_bytes, pages_of(cache), cache.stats().nbytes) < 64 * KIB
    fill(cache, range(15))
    assert len(held(other, range(15))) == 15


@pytest.mark.slow
@pytest.mark.parametrize("when_full", POLICIES)
def test_clearing_and_resizing_beside_stopped_writers_tears_nothing(daemon, client, run, when_full):
    code = f"""
        import random
        cache = shmtensor.data.SharedCache("c", max_bytes="1MiB", when_full={when_full!r})
        say("ready")
        while True:
            key = random.randrange(20)
            cache[key] = np.full(random.randrange(1, 9000), key)
            value = cache.get(19 - key)
            assert value is None or (value == 19 - key).all()
    """
    writers = [run(daemon, code) for _ in range(2)]
    assert [writer.hear() for writer in writers] == ["ready"] * 2
    for _ in range(25):
        size = random.choice([1, 2, 3]) * MIB
        cache = SharedCache("c", max_bytes=size, when_full=when_full, client=client)
        held(cache, range(20))
        for writer in writers:
            stop(writer.pid)
        cache.clear()
        assert len(cache) == 0
        fill(cache, range(100, 105))
        assert len(held(cache, range(100, 105))) == 5
        for writer in writers:
            os.kill(writer.pid, signal.SIGCONT)
        wait_until(lambda: held(cache, range(20)))  # noqa: B023
        held(cache, range(100, 105))
    assert all(writer.process.poll() is None for writer in writers)


@pytest.mark.parametrize("when_full", POLICIES)
@pytest.mark.parametrize("count", [5, 47])
def test_a_raised_bound_keeps_the_values_and_adds_room(daemon, client, when_full, count):
    small = SharedCache("c", max_bytes="1MiB", when_full=when_full, client=client)
    fill(small, range(count))
    before = held(small, range(count))
    large = SharedCache("c", max_bytes="16MiB", when_full=when_full, client=client)
    assert held(large, range(count)) == before
    fill(large, range(100, 200))
    daemon.crash()
    fill(small, range(200, 300))
    for cache in (small, large):
        assert held(cache, range(300)) == before | set(range(100, 300))
        assert cache.stats().max_bytes == 16 * MIB
    fill(large, range(300, 900))
    assert len(large) == len(held(large, range(900))) > 290
    assert pages_of(large) <= client.stats().used_bytes <= 16 * MIB


@pytest.mark.parametrize("when_full", POLICIES)
@pytest.mark.parametrize("count", [5, 200])
def test_a_lowered_bound_is_honoured(client, when_full, count):
    large = SharedCache("c", max_bytes="64MiB", when_full=when_full, client=client)
    fill(large, range(count))
    small = SharedCache("c", max_bytes="1MiB", when_full=when_full, client=client)
    assert held(small, range(count)) == (set(range(5)) if count == 5 else set())
    fill(large, range(300, 400))
    assert len(held(small, range(400))) > 15
    assert pages_of(small) <= client.stats().used_bytes <= MIB


@pytest.mark.parametrize("when_full", POLICIES)
def test_it_grows_again_when_pressure_has_passed(start_daemon, when_full):
    with start_daemon("--max-bytes", "64MiB").connect() as client:
        cache = SharedCache("c", max_bytes="40MiB", when_full=when_full, client=client)
        fill(cache, [0])
        client.put("model", np.ones(50 * MIB, np.uint8))
        with pytest.raises(OutOfSpaceError, match="nearly used up"):
            fill(cache, [1], 3 * MIB)
        if when_full == "evict":
            fill(cache, range(100))
            assert 30 < len(cache) < 50
        client.delete("model")
        fill(cache, range(100, 300))
        fill(cache, [300], 3 * MIB)
        assert len(held(cache, range(100, 301))) == 201


def test_idle_caches_give_way_least_recently_used_first(start_daemon):
    with start_daemon("--max-bytes", "32MiB").connect() as client:
        for name in ("pinned", "older", "newer"):
            cache = SharedCache(name, max_bytes="6MiB", evictable=name != "pinned", client=client)
            fill(cache, range(130))
        del cache
        assert 0 in SharedCache("older", max_bytes="6MiB", client=client)
        client.put("model", np.ones(18 * MIB, np.uint8))
        assert [entry.name for entry in client.list()] == ["model", "older", "pinned"]
        cache = SharedCache("older", max_bytes="6MiB", client=client)
        with pytest.raises(OutOfSpaceError):
            client.put("more", np.ones(6 * MIB, np.uint8))
        assert 0 in cache


@pytest.mark.slow
def test_the_last_opener_sets_the_options_and_a_restart_keeps_them(daemon, client):
    cache = SharedCache("c", max_bytes=MIB, client=client)
    SharedCache("c", max_bytes=MIB, evictable=False, idle_ttl=900, client=client)
    daemon.crash()
    assert (client.info("c").evictable, client.info("c").idle_ttl) == (False, 900)
    with pytest.raises(InvalidRequestError, match="idle_ttl"):
        SharedCache("c", max_bytes=MIB, idle_ttl=-1, client=client)
    SharedCache("c", max_bytes=MIB, idle_ttl=0, client=client)
    assert client.list()
    del cache
    daemon.wait_until_empty()


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_forked_worker_outlasts_its_parents_lease(start_daemon, run, is_evicted):
    daemon = start_daemon("--max-bytes", "32MiB")
    code = """
        import os
        cache = shmtensor.data.SharedCache("c", max_bytes="16MiB")
        cache[0] = np.full(5 << 17, 0)
        if os.fork():
            os._exit(0)
        pause()
        for key in range(1, 9):
            cache[key] = np.full(1 << 17, key)
        say(all((cache[key] == key).all() for key in range(9))); pause()
        cache.clear()
        say(len(cache))
    """
    with daemon.connect() as client:
        worker = run(daemon, code)
        wait_until(lambda: worker.process.poll() == 0 and not client.stats().num_leases)
        if is_evicted:
            client.put("model", np.ones(30 * MIB, np.uint8))
        worker.resume()
        assert worker.hear() == "True"
        assert [entry.num_leases for entry in client.list("c")] == ([] if is_evicted else [1])
        worker.resume()
        assert worker.hear() == "0"


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_deleted_cache_that_grows_does_not_come_back(daemon, client, is_made_again):
    old = SharedCache("c", max_bytes="64MiB", client=client)
    client.delete("c")
    if is_made_again:
        SharedCache("c", max_bytes="64MiB", client=client)
    fill(old, range(8), MIB)
    daemon.crash()
    states = [entry.state for entry in client.list(all=True)]
    assert states == (["retired", "current"] if is_made_again else ["retired"])
    fill(old, range(8, 16), MIB)
    assert len(held(old, range(16))) == 16
    assert len(SharedCache("c", max_bytes="64MiB", client=client)) == 0


def test_a_growth_that_cannot_be_written_down_changes_nothing(daemon, client):
    cache = SharedCache("c", max_bytes="64MiB", client=client)
    fill(cache, [0])
    used = client.stats().used_bytes
    (record,) = (daemon.address / "state").glob("*.record")
    record.with_suffix(".partial").symlink_to("/dev/full")
    with pytest.raises(OutOfSpaceError, match="cannot write"):
        fill(cache, [1], 8 * MIB)
    assert client.stats().used_bytes == used
    daemon.crash()
    fill(cache, [2], 8 * MIB)
    assert held(SharedCache("c", max_bytes="64MiB", client=client), range(3)) == {0, 2}


def test_a_crash_in_the_middle_of_a_clear_leaves_an_empty_cache(daemon, client):
    cache = SharedCache("c", max_bytes=MIB, client=client)
    fill(cache, range(3))
    cache._cache.file().header[cache_layout.SERIAL] += 1
    assert not held(cache, range(3))
    daemon.crash()
    fill(cache, [3])
    assert held(cache, range(4)) == {3}


def test_a_replaced_cache_that_grows_outlives_the_loss_of_the_newest(daemon, client):
    old = SharedCache("c", max_bytes="64MiB", fingerprint="old", client=client)
    SharedCache("c", max_bytes="64MiB", fingerprint="new", client=client)
    fill(old, range(4), MIB)
    (newest,) = (daemon.address / "state").glob("*.record")
    newest.unlink()
    for stop_key in (8, 12):
        daemon.crash()
        again = SharedCache("c", max_bytes="64MiB", fingerprint="old", client=client)
        fill(again, range(stop_key - 4, stop_key), MIB)
        assert len(held(again, range(stop_key))) == stop_key
        assert [entry.state for entry in client.list(all=True)] == ["current"]


@pytest.mark.slow
def test_a_full_runtime_folder_is_named_as_the_cause(start_daemon):
    daemon = start_daemon()
    daemon.stop()
    daemon._launcher = None
    daemon._command[:0] = with_small_tmpfs(daemon.address / "state", "64k")
    daemon.start()
    # A record too long to share a file with others needs new room each time that it is written.
    options = {"max_bytes": "64MiB", "when_full": "evict", "fingerprint": "long" * 200}
    with daemon.connect() as client:
        cache = SharedCache("c", client=client, **options)
        cache["small"] = 1
        ballast = Path(f"/proc/{daemon.process.pid}/root{daemon.address}/state/ballast")
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(64 * KIB))
        large = np.ones(8 * MIB, np.uint8)
        with pytest.raises(
            OutOfSpaceError, match=r"cannot grow.*runtime folder.*enlarge"
        ) as raised:
            cache["large"] = large
        assert "quota" not in str(raised.value)
        assert cache["small"] == 1
        ballast.unlink()
        cache["large"] = large
        assert (cache["large"] == large).all()


@pytest.mark.parametrize("when_full", ["keep", "evict"])
def test_an_open_cache_grows_after_the_daemon_has_forgotten_it(daemon, client, when_full):
    cache = SharedCache("lost", max_bytes="64MiB", when_full=when_full, client=client)
    client.delete("lost")
    daemon.stop()
    daemon.start()
    for key in range(100):
        cache[key] = bytes([key]) * 100_000
    assert [cache.get(key) for key in range(100)] == [bytes([key]) * 100_000 for key in range(100)]
    cache.clear()
    assert len(cache) == 0
