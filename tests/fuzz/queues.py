"""Damage a queue's header, a consumer's hand, or a note in its pipe.

Each put and get must return or refuse. The daemon must still list the queue.
"""

import contextlib
import os
import queue

import numpy as np

import shmtensor
from shmtensor._items.queue import queue_layout as layout
from tests.fuzz import bounds, mutate, serving
from tests.fuzz.runner import may_refuse

WORDS = [layout.MAXSIZE, layout.MAX_BYTES, layout.IS_AWAITED, layout.SENT, layout.TOTALS + 1]
WORDS += [layout.IS_DELETED, layout.ARENAS_MADE, layout.ARENAS, layout.ARENAS + 1]


@contextlib.contextmanager
def target(folder):
    with serving.daemon_in(folder) as daemon:
        yield lambda random: attempt(random, daemon.address)


def attempt(random, address):
    with (
        shmtensor.connect(address) as client,
        contextlib.closing(shmtensor.Queue(max_bytes="8MiB", client=client)) as items,
    ):
        items.put(np.ones(random.choice([3, 10_000])))
        damage = random.choice([_damage_word, _damage_word, _damage_hand, _damage_note])
        damage(random, items._open().shared)
        client.list(all=True)
        with may_refuse(), contextlib.suppress(queue.Full):
            items.put_nowait(np.ones(random.choice([3, 100_000])))  # which may need a new arena
        return bounds.count_items(items, tries=4) == 2


def _damage_word(random, shared):
    for word in random.sample(WORDS, random.choice([1, 1, 3])):
        shared.words[word] = random.choice(mutate.NUMBERS) % (1 << 64)


def _damage_hand(random, shared):
    number = random.choice([0, 1, len(shared.header.flags) - 1])
    shared.header.hand(number)[:] = _damaged_note(random, shared)[: layout.NOTE].ljust(layout.NOTE)
    shared.header.flags[number] = random.choice([0, 1, 255])


def _damage_note(random, shared):
    os.write(shared.notes.fd, _damaged_note(random, shared))


def _damaged_note(random, shared):
    note = os.read(shared.notes.fd, layout.NOTE)
    os.write(shared.notes.fd, note)
    return mutate.data(random, note)
