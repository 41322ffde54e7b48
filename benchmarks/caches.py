"""SharedCache beside lmdb and diskcache on tmpfs.

It needs the `peers` extra.
"""

import itertools
import pickle
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import diskcache
import lmdb
import numpy as np
import torch

import shmtensor
from benchmarks.measure import private_daemon, race, report_pair
from shmtensor._units import GIB, KIB, format_size
from shmtensor.data import SharedCache

_ROUNDS = 7


class Lmdb:
    def __init__(self, folder: str) -> None:
        self._env = lmdb.open(folder, map_size=8 * GIB, sync=False, metasync=False)

    def __setitem__(self, key: int, value: object) -> None:
        with self._env.begin(write=True) as transaction:
            transaction.put(b"%d" % key, pickle.dumps(value, 5))

    def __getitem__(self, key: int) -> Any:
        with self._env.begin(buffers=True) as transaction:
            return pickle.loads(transaction.get(b"%d" % key))


def put(cache: Any, value: object, keys: Iterator[int], count: int) -> None:
    for key in itertools.islice(keys, count):
        cache[key] = value


def hit(cache: Any, keys: Iterator[int], count: int) -> None:
    for key in itertools.islice(keys, count):
        cache[key]


def shuffled(count: int) -> Iterator[int]:
    return itertools.cycle(random.Random(0).sample(range(count), count))


def compare(client: shmtensor.Client, what: str, value: object, count: int) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        caches = {
            "lmdb": Lmdb(f"{folder}/lmdb"),
            "ours": SharedCache("values", max_bytes="4GiB", client=client),
            "diskcache": diskcache.Cache(f"{folder}/diskcache", size_limit=8 * GIB),
        }
        puts = {
            name: partial(put, cache, value, itertools.count(), count)
            for name, cache in caches.items()
        }
        report_pair(f"a put of {what}", race(puts, _ROUNDS), ">= 1", count)
        hits = {
            name: partial(hit, cache, shuffled(count * (_ROUNDS + 1)), count)
            for name, cache in caches.items()
        }
        report_pair(f"a hit of {what}", race(hits, _ROUNDS), ">= 1.2", count)
    client.delete("values")


def scale(client: shmtensor.Client) -> None:
    value = np.ones(16, np.float32)
    calls = 500
    puts = {}
    hits = {}
    for count in (1_000_000, 10_000):
        name = f"among {count:,} keys"
        cache = SharedCache(str(count), max_bytes="1GiB", client=client)
        keys = itertools.count()
        put(cache, value, keys, count)
        puts[name] = partial(put, cache, value, keys, calls)
        hits[name] = partial(hit, cache, shuffled(count), calls)
    report_pair("a hit", race(hits, 15), "<= 1.5", calls)
    report_pair("a put", race(puts, _ROUNDS), "<= 1.5", calls)


def main() -> None:
    torch.set_num_threads(1)
    with private_daemon() as client:
        for nbytes, count in ((147 * KIB, 500), (1536, 4000)):
            array = np.ones(nbytes, np.uint8)
            size = format_size(nbytes)
            compare(client, f"an array of {size}", array, count)
            compare(client, f"an array of {size} and a label", (array, 1), count)
            compare(client, f"a tensor of {size} and a label", (torch.from_numpy(array), 1), count)
        scale(client)


if __name__ == "__main__":
    main()
