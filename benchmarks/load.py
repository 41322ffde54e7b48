"""The daemon under load: many connections, many entries, many names, and busy neighbours."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shmtensor
from benchmarks.measure import (
    get_by_request,
    private_daemon,
    race,
    report,
    report_pair,
    report_times,
    seconds_of,
)
from benchmarks.recovery import seconds_to_recover
from shmtensor._units import KIB, MIB

_SPAWN: Any = multiprocessing.get_context("spawn")
_SMALL = np.ones(KIB, np.uint8)
WINDOWS = 5
WINDOW_SECONDS = 1.5
MANY = 100_000

Work = Callable[[shmtensor.Client], Iterator[object]]


def _work(address: Path, work: Work, ready: Any) -> None:
    for _ in work(shmtensor.connect(address, timeout=120)):
        ready.set()


@contextlib.contextmanager
def beside(client: shmtensor.Client, work: Work) -> Iterator[None]:
    """Another process does that work, and has been through it once."""
    ready = _SPAWN.Event()
    process = _SPAWN.Process(target=_work, args=(client.address, work, ready))
    process.start()
    try:
        while not ready.wait(0.1):
            assert process.is_alive(), "the neighbour has failed"
        yield
        assert process.is_alive(), "the neighbour has failed"
    finally:
        process.kill()
        process.join()


def small_gets(client: shmtensor.Client, what: str) -> None:
    """Each get asks the daemon. The p99 is taken in each of a few windows of time."""
    client.put("small", _SMALL)
    get = partial(get_by_request, client, "small", "numpy")
    windows: list[list[float]] = [[] for _ in range(WINDOWS)]
    for window in windows:
        end = time.monotonic() + WINDOW_SECONDS
        while time.monotonic() < end:
            window.append(seconds_of(get))
    p99s = [float(np.percentile(window, 99)) * 1000 for window in windows]
    report(f"p99 ms of a get that asks the daemon, {what}", p99s, "<= 20")
    report_times(
        {"any get": list(itertools.chain(*windows)), "the worst": [max(map(max, windows))]}
    )


def lists(client: shmtensor.Client) -> Iterator[object]:
    while True:
        yield client.list()


def evicts(client: shmtensor.Client) -> Iterator[object]:
    """Small entries fill the quota, and a large one then evicts hundreds of them."""
    large = np.ones(32 * MIB, np.uint8)
    for number in itertools.count():
        for part in range(500):
            client.put(f"cached/{number}/{part}", large[: 64 * KIB], evictable=True)
        client.put("large", large, evictable=True)
        if not client.list("cached/0/0"):  # the quota is full at last
            yield None


def publishes_a_huge_manifest(client: shmtensor.Client) -> Iterator[object]:
    tree = {f"layer{number}": np.ones(4) for number in range(100_000)}
    while True:
        yield client.put("huge", tree)


def connects(client: shmtensor.Client) -> Iterator[object]:
    clients = [shmtensor.connect(client.address, label=str(number)) for number in range(250)]
    held = [each.get("small", framework="numpy") for each in clients]
    while True:
        yield held
        time.sleep(60)


def resident_mib(client: shmtensor.Client) -> float:
    return psutil.Process(client.stats().pid).memory_info().rss / MIB


def fill(client: shmtensor.Client, start: int, stop: int, *, evictable: bool = False) -> None:
    for first in range(start, stop, 5000):
        entries = {f"entry/{n}": _SMALL for n in range(first, min(first + 5000, stop))}
        client.put_many(entries, evictable=evictable)


def evicting_among_few_and_many() -> None:
    names = map("new/{}".format, itertools.count())

    def put(client: shmtensor.Client) -> object:
        return client.put(next(names), _SMALL, evictable=True)

    with contextlib.ExitStack() as stack:
        contestants = {}
        for count in (MANY, 100):
            client = stack.enter_context(private_daemon("--max-entries", str(count)))
            fill(client, 0, count, evictable=True)
            contestants[f"among {count:,} entries"] = partial(put, client)
        report_pair("a put that evicts", race(contestants, rounds=501))


def deleted_names(client: shmtensor.Client) -> None:
    def put_and_delete(start: int, stop: int) -> None:
        for first in range(start, stop, 100):
            entries = {f"request/{number}": number for number in range(first, first + 100)}
            client.put_many(entries)
            for name in entries:
                client.delete(name)

    put_and_delete(MANY, MANY + 1000)
    before = resident_mib(client)
    put_and_delete(0, MANY)
    growth = (resident_mib(client) - before) * MIB / MANY
    report(f"the daemon's growth in bytes for each of {MANY:,} deleted names", [growth])


def main() -> None:
    evicting_among_few_and_many()
    with private_daemon("--max-bytes", "128MiB") as client:
        small_gets(client, "alone")
        with beside(client, publishes_a_huge_manifest):
            small_gets(client, "beside puts of 100,000 tensors")
        client.delete("huge")
        with beside(client, evicts):
            small_gets(client, "beside puts that evict")

    with private_daemon() as client, contextlib.ExitStack() as stack:
        client.put("small", _SMALL)
        for _ in range(8):
            stack.enter_context(beside(client, connects))
        small_gets(client, f"with {client.stats().num_connections:,} connections")
        report("the daemon's resident MiB with those", [resident_mib(client)])

    with private_daemon() as client:
        for start, stop in ((1, 5000), (5000, MANY)):
            fill(client, start, stop)
            with beside(client, lists):
                small_gets(client, f"beside listings of {stop:,} entries")
        report("the daemon's resident MiB with those", [resident_mib(client)])
        seconds = [seconds_to_recover(client) for _ in range(3)]
        report("seconds to recover them after kill -9", seconds)

    with private_daemon() as client:
        deleted_names(client)


if __name__ == "__main__":
    main()
