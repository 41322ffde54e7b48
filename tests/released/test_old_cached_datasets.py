"""What an earlier release's CachedDataset stored is still found after an upgrade in place."""

import pytest

from tests.released.test_upgrade import SECOND, upgrade

JOB = """
    import torch
    from shmtensor.data import CachedDataset

    class Samples:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return {"array": np.full(3, index), "pair": (torch.full((2,), index), str(index))}

    cached = CachedDataset(Samples(), "d", max_bytes="1MiB", fingerprint="v1")
    before = cached.cache.stats().misses
    for index in range(100):
        assert repr(cached[index]) == repr(Samples()[index])
    say(cached.cache.stats().misses - before)
"""


@pytest.mark.slow
def test_its_samples_are_hits(start_release, install, run):
    daemon = start_release(SECOND)
    old = run(daemon, JOB, prefix=install(SECOND).prefix)
    assert old.hear() == "100"
    old.finish()
    upgrade(daemon)
    new = run(daemon, JOB)
    assert new.hear() == "0"
    new.finish()
