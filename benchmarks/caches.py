"""SharedCache beside lmdb and diskcache on tmpfs.

It needs the `peers` extra.
"""

import itertools
import pickle
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import diskcache
import lmdb
import numpy as np
import torch
import torch.utils.data

import shmtensor
from benchmarks.measure import medians, private_daemon, report
from shmtensor._units import GIB, KIB, format_size
from shmtensor.data import SharedCache

_ROUNDS = 5


class Lmdb:
    def __init__(self, folder: str) -> None:
        self._env = lmdb.open(folder, map_size=8 * GIB, sync=False, metasync=False)

    def __setitem__(self, key: int, value: object) -> None:
        with self._env.begin(write=True) as transaction:
            transaction.put(b"%d" % key, pickle.dumps(value, 5))

    def __getitem__(self, key: int) -> Any:
        with self._env.begin(buffers=True) as transaction:
            return pickle.loads(transaction.get(b"%d" % key))


def compare(client: shmtensor.Client, what: str, value: object, count: int) -> None:
    def put(cache: Any, keys: Any) -> None:
        for key in itertools.islice(keys, count):
            cache[key] = value

    def hit(cache: Any) -> None:
        for key in shuffled:
            cache[key]

    shuffled = random.Random(0).sample(range(count * _ROUNDS), count)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        caches = {
            "ours": SharedCache("values", max_bytes="4GiB", client=client),
            "lmdb": Lmdb(f"{folder}/lmdb"),
            "diskcache": diskcache.Cache(f"{folder}/diskcache", size_limit=8 * GIB),
        }
        puts = {name: partial(put, cache, itertools.count()) for name, cache in caches.items()}
        hits = {name: partial(hit, cache) for name, cache in caches.items()}
        for verb, turns, target in (("puts", puts, ">= 1"), ("hits", hits, ">= 1.2")):
            seconds = medians(turns, _ROUNDS)
            detail = ", ".join(
                f"{name} {each / count * 1e6:.1f} us" for name, each in seconds.items()
            )
            ratio = seconds["lmdb"] / seconds["ours"]
            report(f"{verb} per second / lmdb's, {what}", ratio, target, detail)
    client.delete("values")


def scale(client: shmtensor.Client) -> None:
    def each_takes(work: Callable[[int], object], keys: Any) -> float:
        began = time.perf_counter()
        for key in keys:
            work(key)
        return (time.perf_counter() - began) / len(keys)

    cache = SharedCache("keys", max_bytes="1GiB", client=client)
    value = np.ones(16, np.float32)
    figures = []

    def put(key: int) -> None:
        cache[key] = value

    for start, stop in ((0, 10_000), (10_000, 990_000), (990_000, 1_000_000)):
        putting = each_takes(put, range(start, stop))
        figures.append((putting, each_takes(cache.get, random.sample(range(stop), 10_000))))
    for verb, few, many in zip(("put", "hit"), figures[0], figures[2], strict=True):
        detail = f"{few * 1e6:.1f} us, {many * 1e6:.1f} us"
        report(f"time of a {verb}, with 1,000,000 keys / with 10,000", many / few, "<= 1.5", detail)
    client.delete("keys")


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
