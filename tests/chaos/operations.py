"""One function for each kind of order. Each fills in an outcome as it goes."""

import contextlib
import os
import time
import warnings
from multiprocessing.reduction import ForkingPickler

import torch

from shmtensor import NotFoundError
from shmtensor.data import DataLoader
from tests.chaos import contents, leaks
from tests.chaos.orders import Parcel, Sighting


def options_of(order):
    readers = "everyone" if order.family == "kept" else None
    return {"strategy": order.strategy, "metadata": {"stamp": order.stamp}, "readers": readers}


def sighting_of(entry, tensors=None):
    parts = None if tensors is None else contents.verify(tensors)
    return Sighting(entry.version, entry.metadata["stamp"], parts)


def _get_options(actor):
    return {
        "framework": actor.random.choice(["torch", "numpy"]),
        "mode": actor.random.choice([None, None, "read_only"]),
    }


def put(actor, order, outcome):
    tree = contents.tree("abc", order.stamp, actor.random)
    if order.family == "model":
        tree = contents.model(order.stamp)
    if order.family == "kept" and actor.random.random() < 0.2:
        outcome.if_version = order.floor
    entry = actor.client.put(order.name, tree, if_version=outcome.if_version, **options_of(order))
    outcome.sightings.append(sighting_of(entry, tree))


def create(actor, order, outcome):
    (source,) = contents.tree(["only"], order.stamp, actor.random).values()
    with actor.client.create(order.name, source.shape, source.dtype, **options_of(order)) as tensor:
        tensor.copy_(source)
    outcome.sightings.append(Sighting(stamp=order.stamp, parts=actor.hold(tensor)))


def share(actor, order, outcome):
    tree = contents.tree("abc", order.stamp, actor.random) | {"scratch": torch.zeros(1)}
    if actor.random.random() < 0.5:
        tree["a"].share_memory_()
    entry = actor.client.share(order.name, tree, **options_of(order))
    outcome.sightings.append(sighting_of(entry, tree))
    actor.hold(tree)
    again = actor.client.get(order.name, version=entry.version)
    tree["scratch"] += 1
    assert again["scratch"].item() == 1, "a write to shared memory did not reach its other holder"


def get_or_create(actor, order, outcome):
    def build():
        outcome.built = True
        return contents.tree("abc", order.stamp, actor.random)

    tree = actor.client.get_or_create(
        order.name, build, fingerprint=str(order.fingerprint), **options_of(order)
    )
    outcome.sightings.append(Sighting(parts=actor.hold(tree)))


def update(actor, order, outcome):
    changed = contents.tree([f"seat{order.seat}"], order.stamp, actor.random)
    if actor.random.random() < 0.2:
        outcome.if_version = actor.client.info(order.name).version
    entry = actor.client.update(
        order.name, changed, metadata={"stamp": order.stamp}, if_version=outcome.if_version
    )
    outcome.sightings.append(sighting_of(entry))


def delete(actor, order, outcome):
    outcome.sightings.append(sighting_of(actor.client.delete(order.name)))


def get(actor, order, outcome):
    if order.family != "shared" and actor.random.random() < 0.3:
        tree = actor.client.get(order.name)
        outcome.sightings.append(Sighting(parts=contents.verify(tree)))
        for tensor in tree.values() if isinstance(tree, dict) else [tree]:
            tensor.zero_()  # which no one else may see
    else:
        tree = actor.client.get(order.name, **_get_options(actor))
        outcome.sightings.append(Sighting(parts=actor.hold(tree)))


def lease(actor, order, outcome):
    with actor.client.lease(order.name, **_get_options(actor)) as held:
        outcome.sightings.append(sighting_of(held.entry, held.tensors))
        actor.hold(held.tensors)
    # Whatever has become of the name, the version is there for as long as it is held.
    with actor.client.lease(order.name, version=held.entry.version) as again:
        outcome.sightings.append(sighting_of(again.entry, again.tensors))


def recheck(actor, order, outcome):
    actor.recheck()


def follow(actor, order, outcome):
    if order.name not in actor.followers:
        actor.followers[order.name] = actor.client.follow(order.name)
    while (held := actor.followers[order.name].current()).entry.version < order.floor:
        time.sleep(0.005)  # it must get there unasked
    outcome.sightings.append(sighting_of(held.entry, held.tensors))
    actor.hold(held.tensors)


def watch(actor, order, outcome):
    watcher = actor.client.watch(order.name, min_version=order.floor, wait=0.1)
    outcome.sightings.append(first := sighting_of(next(watcher)))
    with contextlib.suppress(NotFoundError):  # no one has published in time
        outcome.sightings.append(second := sighting_of(next(watcher)))
        assert second.version > first.version, f"watch gave {first}, and then {second}"


def send(actor, order, outcome):
    """As a queue would, whose locks a kill would leave locked."""
    with actor.client.lease(order.name) as held, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        outcome.sightings.append(sighting := sighting_of(held.entry, held.tensors))
        data = bytes(ForkingPickler.dumps(held.tensors))
    outcome.parcel = Parcel(data, order.name, sighting, os.getpid(), order.began, bool(warned))


def receive(actor, order, outcome):
    parts = actor.hold(ForkingPickler.loads(order.parcel.data))
    assert parts == order.parcel.sighting.parts, f"{order.parcel.sighting} arrived as {parts}"


class _Rows(torch.utils.data.Dataset):
    """Batches of four rows, whose length changes enough that workers need new arenas."""

    def __init__(self, stamp, lengths):
        self._stamp, self._lengths = stamp, lengths

    def __len__(self):
        return 4 * len(self._lengths)

    def __getitem__(self, index):
        return contents.part(str(index), self._stamp, self._lengths[index // 4])


def load(actor, order, outcome):
    def in_worker(number):
        if number == 0 and order.fault and order.fault.victim == "worker":
            actor.set_trap(order)

    lengths = actor.random.choices([16, 2000, 20_000], [6, 3, 1], k=16)
    loader = DataLoader(
        _Rows(order.stamp, lengths),
        batch_size=4,
        num_workers=2,
        worker_init_fn=in_worker,
        multiprocessing_context="fork",
        client=actor.client,
    )
    seen = {}
    for number, batch in enumerate(loader):
        rows = {str(index): row for index, row in enumerate(batch, 4 * number)}
        seen |= actor.hold(rows) if actor.random.random() < 0.2 else contents.verify(rows)
    assert seen == dict.fromkeys(map(str, range(64)), order.stamp), f"the epoch gave {seen}"


def audit(actor, order, outcome):
    actor.let_go()
    leaks.check_actor(actor.client, actor.at_start, order)
