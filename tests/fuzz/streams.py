"""Damage a stream's header, its log, an arena's shape or an item.

A subscriber must get a value within its slot, or a refusal. The daemon must still list the stream.
"""

import contextlib
import os

import numpy as np

import shmtensor
from shmtensor._items import arena_layout
from shmtensor._items.queue.queue_layout import MAX_BYTES, MAXSIZE
from shmtensor._items.stream.stream_layout import CURSORS, IS_LATEST, NOTE, PIDS
from shmtensor._session.holds import Ticket
from shmtensor._tree.devices import aligned
from tests.fuzz import bounds, mutate, serving
from tests.fuzz.shared_lists import ITEMS

VALUES = [item for item in ITEMS if type(item) is not range]


@contextlib.contextmanager
def target(folder):
    with serving.daemon_in(folder) as daemon:
        yield lambda random: attempt(random, daemon.address)


def attempt(random, address):
    with (
        shmtensor.connect(address) as client,
        shmtensor.Stream(client=client) as stream,
        stream.subscribe(latest=random.random() < 0.3) as subscriber,
    ):
        # A large item is mapped, and a small one is copied.
        stream.put(random.choice([np.ones(3), np.ones(10_000), random.sample(VALUES, 3)]))
        damage = random.choice([_damage_header, _damage_log, _damage_shape, _damage_item])
        damage(random, stream._open().shared)
        client.list(all=True)
        return bounds.count_items(subscriber, tries=2) == 1


def _damage_header(random, shared):
    word = random.choice([MAXSIZE, MAX_BYTES, CURSORS, PIDS, IS_LATEST])
    shared.words[word] = random.choice(mutate.NUMBERS) % (1 << 64)
    shared.header.flags[random.randrange(len(shared.header.flags))] = random.randrange(256)
    shared.has_room()


def _damage_log(random, shared):
    """The log can only grow, so a damaged copy of the note follows it. Its key stays right."""
    note = os.pread(shared.notes.fd, NOTE.size, 0)
    key = note[: arena_layout.ID_IN_NOTE] if random.random() < 0.9 else b""
    os.write(shared.notes.fd, key + mutate.data(random, note[len(key) :]))


def _damage_shape(random, shared):
    with _arena_of(shared) as fd:
        number = random.choice(mutate.NUMBERS) % (1 << 64)
        os.pwrite(fd, number.to_bytes(8, "little"), random.choice([8, 16]))


def _damage_item(random, shared):
    with _arena_of(shared) as fd:
        size, count = arena_layout.SHAPE.unpack(os.pread(fd, arena_layout.SHAPE.size, 0))
        ((place, _, _),) = shared.log.notes(0, 1)
        slot = int.from_bytes(place[arena_layout.ID_IN_NOTE :])
        start = aligned(arena_layout.MARKS + count) + slot * size
        # The last bytes stay, since with another generation the item would not be read at all.
        size = min(size - 8, random.choice([16, 1024, 1024]))
        os.pwrite(fd, mutate.data(random, os.pread(fd, size, start))[:size], start)


@contextlib.contextmanager
def _arena_of(shared):
    ((place, _, _),) = shared.log.notes(0, 1)
    arena_id = arena_layout.id_of(shared.hold.version_id, place[: arena_layout.ID_IN_NOTE])
    grant = Ticket(shared.hold.connection, arena_id).claim(0)
    yield grant.handles[0].fd
