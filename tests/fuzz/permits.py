"""Damage the board that a client shares with the daemon. A get must still give the last put."""

import contextlib
import math
import time

import numpy as np

import shmtensor
from shmtensor._entries import repeating
from tests.fuzz import mutate, serving

TIMES = [0.0, -1.0, 1e308, -1e308, math.inf, -math.inf, math.nan]


@contextlib.contextmanager
def target(folder):
    with serving.daemon_in(folder) as daemon:
        yield lambda random: attempt(random, daemon.address)


def attempt(random, address):
    with shmtensor.connect(address) as client:
        for value in range(3):
            client.put("w", np.full(4, value), evictable=True, idle_ttl=60)
            for _ in range(3):
                assert client.get("w", framework="numpy").tolist() == [value] * 4
                _damage(random, repeating._boards[client.connection.channel])
                client.list(all=True)
        client.delete("w")
    return True


def _damage(random, board):
    for slot in range(len(board.words)):
        if random.random() < 0.5:
            board.uses[slot] = random.choice([*TIMES, time.monotonic() + 1e6])
        if random.random() < 0.2:
            board.words[slot] = random.choice(mutate.NUMBERS) % (1 << 64) - (1 << 63)
