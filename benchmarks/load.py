"""The daemon under load: many connections, many entries, many names, and busy neighbours."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shmtensor
from benchmarks.measure import get_by_request, in_ms, medians, private_daemon, report
from shmtensor._units import KIB, MIB

_SPAWN: Any = multiprocessing.get_context("spawn")
_SMALL = np.ones(KIB, np.uint8)

Work = Callable[[shmtensor.Client], Iterator[object]]


def _work(address: Path, work: Work, ready: Any) -> None:
    for _ in work(shmtensor.connect(address, timeout=120)):
        ready.set()


@contextlib.contextmanager
def beside(client: shmtensor.Client, work: Work) -> Iterator[None]:
    """Another process does that work, and has been through it once."""
    ready = _SPAWN.Event()
    (process := _SPAWN.Process(target=_work, args=(client.address, work, ready))).start()
    try:
        assert ready.wait(300), "the neighbour has failed"
        yield
        assert process.is_alive(), "the neighbour has failed"
    finally:
        process.kill()
        process.join()


def small_gets(client: shmtensor.Client, what: str) -> None:
    client.put("small", _SMALL)
    times = []
    end = time.monotonic() + 8
    while (began := time.monotonic()) < end:
        get_by_request(client, "small", "numpy")
        times.append((time.monotonic() - began) * 1000)
    p99 = statistics.quantiles(times, n=100)[98]
    detail = f"median {statistics.median(times):.2f}"
    report(f"p99 ms of a first get, {what}", p99, "<= 20", f"{detail}, worst {max(times):.0f}")


def lists(client: shmtensor.Client) -> Iterator[object]:
    while True:
        yield client.list()


def evicts(client: shmtensor.Client) -> Iterator[object]:
    """Small entries fill the quota, and a large one then evicts hundreds of them."""
    large = np.ones(32 * MIB, np.uint8)
    for number in itertools.count():
        for part in range(500):
            client.put(f"cached/{number}/{part}", large[: 64 * KIB], evictable=True)
        yield client.put("large", large, evictable=True)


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
        for count in (100, 100_000):
            client = stack.enter_context(private_daemon("--max-entries", str(count)))
            fill(client, 0, count, evictable=True)
            contestants[f"{count:,}"] = partial(put, client)
        seconds = medians(contestants, rounds=501)
    ratio = seconds["100,000"] / seconds["100"]
    report("a put that evicts, among 100,000 entries / among 100", ratio, "", in_ms(seconds))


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
        report("the daemon's resident MiB with those", resident_mib(client))

    with private_daemon() as client:
        for start, stop in ((1, 5000), (5000, 100_000)):
            fill(client, start, stop)
            with beside(client, lists):
                small_gets(client, f"beside listings of {stop:,} entries")
        report("the daemon's resident MiB with those", resident_mib(client))
        os.kill(client.stats().pid, signal.SIGKILL)
        began = time.monotonic()
        with shmtensor.connect(client.address, timeout=120) as patient:
            assert patient.stats().num_entries == 100_000
        report("seconds to recover them after kill -9", time.monotonic() - began)

    with private_daemon() as client:
        for number in range(200_000):
            if number == 1000:
                before = resident_mib(client)
            client.put(f"request/{number}", number)
            client.delete(f"request/{number}")
        growth = (resident_mib(client) - before) * MIB / 199_000
        report("the daemon's growth in bytes for each of 200,000 deleted names", growth)


if __name__ == "__main__":
    main()
