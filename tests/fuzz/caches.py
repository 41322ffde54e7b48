"""A damaged cache must give a miss, a value within its own copy, or a refusal.

A queue's item has the same form as a cache's value, and goes through the same code.
"""

import contextlib

import numpy as np

import shmtensor
from shmtensor._items.cache import cache_layout
from shmtensor.data import SharedCache
from tests.fuzz import bounds, mutate
from tests.fuzz.runner import may_refuse
from tests.fuzz.shared_lists import ITEMS
from tests.harness import Daemon


@contextlib.contextmanager
def target(folder):
    with contextlib.closing(Daemon(folder / "run")) as daemon:
        yield lambda random: attempt(random, daemon.address)


def attempt(random, address):
    when_full = random.choice(["keep", "evict"])
    client = shmtensor.connect(address)
    cache = SharedCache("c", max_bytes="128KiB", when_full=when_full, client=client)
    client.delete("c")
    several = random.sample([item for item in ITEMS if type(item) is not range], 3)
    cache[0] = several if random.random() < 0.7 else np.ones((3, 5), np.int16).T
    file = cache._cache.file()
    if random.random() < 0.1:
        words = range(cache_layout.INDEX // 8, cache_layout.level_start(1) // 8)
        place = random.choice([word for word in words if file.header[word]])
        file.header[place] = random.choice(mutate.NUMBERS) % (1 << 64)
    else:
        size = 16 if random.random() < 0.2 else file.log.end()
        log = file.log.mapped.view
        log[:size] = mutate.data(random, bytes(log[:size])).ljust(size)[:size]
    with may_refuse():
        value = cache.get(0)
        spans = [*bounds.spans(value)]
        assert all(stop - start <= 128 * 1024 for start, stop in spans)
        return value is not None
    return False
