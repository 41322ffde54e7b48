"""Damage what a `CachedDataset` stores: a bundle of rows, or one sample with its stamps."""

import contextlib

import numpy as np

import shmtensor
from shmtensor._items.dataset import stored
from shmtensor._items.dataset.bundles import Bundles
from shmtensor.data import SharedCache
from tests.fuzz import mutate, serving
from tests.fuzz.runner import may_refuse

ROWS = [{"tokens": [n, 2], "text": "a", "array": np.ones((1, 2), "i2")} for n in range(3)]


@contextlib.contextmanager
def target(folder):
    with serving.daemon_in(folder) as daemon:
        yield (
            lambda random: (
                _read_bundle(random, daemon.address) if random.random() < 0.7 else _unwrap(random)
            )
        )


def _read_bundle(random, address):
    with shmtensor.connect(address) as client:
        cache = SharedCache("c", max_bytes="128KiB", client=client)._cache
        client.delete("c")
        assert Bundles(cache, 0, len(ROWS)).put(range(len(ROWS)), ROWS, are_plain=True)
        log = cache.file().log
        size = log.end()
        view = log.mapped.view
        view[:size] = mutate.data(random, bytes(view[:size])).ljust(size)[:size]
        with may_refuse():
            return all(Bundles(cache, 0, len(ROWS)).get(range(len(ROWS))))
    return False


def _unwrap(random):
    mark, stamps, packed = stored.wrap({"tokens": [1, 2], "text": "a"}, [b"stamp"])
    with may_refuse():
        stored.unwrap([mark, stamps, mutate.data(random, packed)])
        return True
    return False
