"""A cache that an earlier release made can do all that a new one can."""

import numpy as np
import pytest

from shmtensor._units import MIB
from shmtensor.data import SharedCache
from tests.released.test_upgrade import SECOND, upgrade

KEYS = [*range(40), "a:b", b"\0", "long" * 2000]


def test_its_values_stay_when_it_is_opened_or_enlarged(start_release, install, run):
    daemon = start_release(SECOND)
    code = f"""
        from shmtensor.data import SharedCache
        caches = [("a", "keep", "v1"), ("b", "evict", [1]), ("c", "keep", "x" * 300)]
        for name, policy, mark in caches:
            cache = SharedCache(name, max_bytes="1MiB", when_full=policy, fingerprint=mark)
            for number, key in enumerate({KEYS}):
                cache[key] = np.full(5000, number)
    """
    run(daemon, code, prefix=install(SECOND).prefix).finish()
    upgrade(daemon)

    def contents(cache):
        return {key: cache[key].tolist() for key in KEYS if key in cache}

    with daemon.connect() as client:
        for name, policy, mark in [("a", "keep", "v1"), ("b", "evict", [1])]:
            options = {"when_full": policy, "fingerprint": mark, "client": client}
            before = contents(SharedCache(name, max_bytes=MIB, **options))
            assert len(before) > 20
            assert all(value == [KEYS.index(key)] * 5000 for key, value in before.items())
            larger = SharedCache(name, max_bytes=16 * MIB, **options)
            larger["large"] = np.ones(MIB)
            assert contents(larger) == before
            assert "large" in larger
        cache = SharedCache("c", max_bytes=MIB, fingerprint="x" * 300, client=client)
        assert len(cache) > 20
        cache.clear()
        cache[0] = 1
        assert (len(cache), cache[0]) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("is_deleted", [False, True])
def test_it_gives_way_and_stays_deleted(start_release, install, run, is_deleted):
    daemon = start_release(SECOND, "--max-bytes", "32MiB")
    code = f"""
        from shmtensor.data import SharedCache
        cache = SharedCache("c", max_bytes="20MiB")
        if {is_deleted}:
            client.delete("c")
        cache[0] = np.ones(2 << 20)
        say("filled"); pause()
    """
    old = run(daemon, code, prefix=install(SECOND).prefix)
    assert old.hear() == "filled"
    upgrade(daemon)
    old.kill()
    with daemon.connect() as client:
        states = [entry.state for entry in client.list(all=True)]
        assert states == ["retired" if is_deleted else "current"]
        if not is_deleted:
            client.put("model", np.ones(24 * MIB, np.uint8))
            assert not client.list("c")
