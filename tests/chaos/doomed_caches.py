"""Orders for a cache that is deleted while it grows. Those who have it open go on using it."""

import contextlib

from shmtensor import NotFoundError
from shmtensor.data import SharedCache
from tests.chaos import contents

_NAME = "cache/doomed"
_VALUES = 8


def delete_cache(actor, order, outcome):
    outcome.built = True  # a delete may fail in a crash
    with contextlib.suppress(NotFoundError):
        actor.client.delete(_NAME)
    outcome.built = False


def grow_cache(actor, order, outcome):
    """Each order deletes it, so it never comes near its limit and has room for every value."""
    outcome.built = True
    cache = SharedCache(_NAME, max_bytes="256MiB", client=actor.client)
    outcome.built = False
    keys = [f"{order.stamp}/{number}" for number in range(_VALUES)]
    last_before_the_delete = actor.random.choice(keys)
    for key in keys:
        cache[key] = {key: contents.part(key, order.stamp, 40_000)}
        if key == last_before_the_delete:
            delete_cache(actor, order, outcome)
    for key in keys:
        found = cache.get(key)
        if found:
            assert contents.verify(found) == {key: order.stamp}, "another key's value"
        else:
            outcome.misses += 1
