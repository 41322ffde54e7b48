"""Orders for async calls, models, history, batches, quotas, users, queues and caches."""

import asyncio
import contextlib
import os
import queue
import time

import numpy as np
import pytest
import torch

import shmtensor
from shmtensor import AccessDeniedError, NotFoundError, OutOfSpaceError
from shmtensor.data import SharedCache
from tests.chaos import contents
from tests.chaos.operations import options_of, sighting_of
from tests.chaos.orders import ITEMS_OF_AN_ORDER, QUOTA, Sighting
from tests.harness import MIB

_CACHED_KEYS = 40


def alease(actor, order, outcome):
    async def lease():
        cancelled = asyncio.create_task(actor.client.aget(order.name))
        await asyncio.sleep(actor.random.choice([0, 0.0003]))
        cancelled.cancel()
        await asyncio.gather(cancelled, return_exceptions=True)
        return await actor.client.alease(order.name)

    with asyncio.run(lease()) as held:
        outcome.sightings.append(sighting_of(held.entry, held.tensors))
        actor.hold(held.tensors)


def new_model():
    model = torch.nn.Module()
    for key, tensor in contents.model(0).items():
        model.register_buffer(key, tensor)
    return model


def swap_in_mid_request(actor, order, outcome):
    """On a name that only this seat writes, so that a version is sure to come during a request."""
    client, name, outcome.built = actor.client, f"swapped/{order.seat}", True
    client.put(name, contents.model(order.stamp))
    with client.follow_module(name, new_model()) as follower, follower.current() as (model, _):
        client.put(name, contents.model(0))
        time.sleep(0.02)
        stamps = contents.verify(dict(model.named_buffers()))
        assert set(stamps.values()) == {order.stamp}, "a request's model moved"


def follow_module(actor, order, outcome):
    if order.name not in actor.models:
        actor.models[order.name] = actor.client.follow_module(order.name, new_model())
    while True:
        with actor.models[order.name].current() as (model, entry):
            before = sighting_of(entry, dict(model.named_buffers()))
            time.sleep(0.002)  # so that versions arrive during a request
            assert sighting_of(entry, dict(model.named_buffers())) == before, (
                "a request's model moved"
            )
        if entry.version >= order.floor:
            outcome.sightings.append(before)
            return


def put_many(actor, order, outcome):
    trees = contents.batch(order.name, order.stamp, actor.random)
    entries = actor.client.put_many(trees, **options_of(order))
    outcome.sightings.append(sighting_of(entries[0], trees[order.name]))


def get_many(actor, order, outcome):
    first, *rest = actor.client.get_many(contents.batch_names(order.name))
    parts = contents.verify(first)
    for other in rest:
        assert contents.verify(other) == parts, "get_many mixed two batches"
    actor.hold(actor.random.choice(rest))
    outcome.sightings.append(Sighting(parts=parts))


def clone_and_roll_back(actor, order, outcome):
    """On a name that only this process writes, so that it knows what each step must give."""
    client, name = actor.client, f"rolled/{os.getpid()}"
    with client.lease(order.name) as source:
        outcome.sightings.append(seen := sighting_of(source.entry, source.tensors))
        outcome.built = True
        cloned = client.clone(order.name, name, version=seen.version, keep=3)
    assert actor.hold(client.get(name)) == seen.parts, "a clone differs from its source"
    client.put(name, contents.tree("abc", order.stamp, actor.random))
    client.clone(name, alias := f"{name}/alias", version=cloned.version)
    assert actor.hold(client.get(alias)) == seen.parts, "a clone is of another version"
    entry = client.rollback(name, cloned.version)
    assert entry.version > cloned.version + 1, "a rollback took an old number"
    assert actor.hold(client.get(name)) == seen.parts, "a rollback gave another version"


def crowd(actor, order, outcome):
    """Keep the quota full, so that every other publisher has to evict."""
    client, outcome.built = actor.client, True
    tree = contents.tree("ab", order.stamp, actor.random)
    tree["scratch"] = np.zeros(12 * MIB, np.uint8)
    client.put(name := f"evictable/{order.stamp}", tree, evictable=True, strategy=order.strategy)
    with contextlib.suppress(NotFoundError):
        assert set(actor.hold(client.get(name, keys=["a", "b"])).values()) == {order.stamp}
    with pytest.raises(OutOfSpaceError):
        client.create("too large", QUOTA + 1, torch.uint8).__enter__()
    assert client.stats().used_bytes <= QUOTA, "the quota is passed"


def visit(actor, order, outcome):
    """As another user, who may read only `kept`, and has names of their own."""
    client, private = actor.client, f"updated/{order.strategy}"
    with client.lease(order.name, owner=0) as held:
        outcome.sightings.append(sighting_of(held.entry, held.tensors))
        actor.hold(held.tensors)
    outcome.built = True
    for forbidden in (client.get, client.delete):
        with pytest.raises(AccessDeniedError):
            forbidden(private, owner=0)
    client.put(private, contents.tree("abc", order.stamp, actor.random), strategy=order.strategy)
    assert set(actor.hold(client.get(private)).values()) == {order.stamp}, "two users' names mixed"


def open_queue(client):
    return shmtensor.Queue("queue", maxsize=12, client=client)


def enqueue(actor, order, outcome):
    items = actor.opened("queue", open_queue, outcome)
    with contextlib.suppress(queue.Full):
        for number in range(ITEMS_OF_AN_ORDER):
            item = (order.stamp, number, contents.tree([str(number)], order.stamp, actor.random))
            if actor.random.random() < 0.2 and not order.in_handler:
                asyncio.run(items.aput(item, timeout=0.005))
            else:
                items.put(item, timeout=0.005)
            outcome.sent.append(item[:2])


def dequeue(actor, order, outcome):
    items = actor.opened("queue", open_queue, outcome)
    with contextlib.suppress(queue.Empty):
        for _ in range(ITEMS_OF_AN_ORDER):
            if actor.random.random() < 0.2 and not order.in_handler:
                stamp, number, tree = asyncio.run(items.aget(timeout=0.005))
            else:
                stamp, number, tree = items.get(timeout=0.005)
            outcome.received.append((stamp, number))
            assert actor.hold(tree) == {str(number): stamp}, "an item has another's tensors"


def use_cache(actor, order, outcome):
    when_full = actor.random.choice(["keep", "evict"])
    name, size = f"cache/{when_full}", "6MiB" if when_full == "evict" else "24MiB"
    cache = actor.opened(
        name,
        lambda client: SharedCache(name, max_bytes=size, when_full=when_full, client=client),
        outcome,
    )
    for key in map(str, actor.random.sample(range(_CACHED_KEYS), 4)):
        tree = contents.tree([key], order.stamp, actor.random)
        assert [*contents.verify(cache.get_or_create(key, tree.copy))] == [key], (
            "another key's value"
        )
        cache[key] = tree
    own = f"seat{order.seat}"
    cache[own] = contents.tree([own], order.stamp, actor.random)
    found = cache.get(own)
    assert not found or contents.verify(found) == {own: order.stamp}, "an overwritten value"
    assert cache.stats().nbytes <= cache.stats().max_bytes
