"""One Stream with four subscribers, beside four Queues. Each reader reads every page of each item.

Each is 8 items deep, and its readers are other processes. With fewer cores than processes, the
readers' work holds the producer back. So the producer's own work is also given, as its CPU time.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import shmtensor
from benchmarks.measure import private_daemon, race, report, report_pair, take_turns
from shmtensor._units import KIB, MIB, format_size

_READERS = 4
_DEPTH = 8
_FORK = multiprocessing.get_context("fork")

Channel = shmtensor.Queue[Any] | shmtensor.Stream[Any]


def _read(channel: Channel, done: Any) -> None:
    """An item of None asks for a sign that all before it have been read."""
    reader = channel.subscribe() if isinstance(channel, shmtensor.Stream) else channel
    done.release()
    while True:
        item = reader.get()
        if item is None:
            done.release()
        else:
            item[:: 4 * KIB].sum()
        del item


@contextlib.contextmanager
def _reading(channels: Sequence[Channel]) -> Iterator[Callable[[Any, int], None]]:
    """Gives a function that has every reader read so many items. There is a channel for each."""
    done = _FORK.Semaphore(0)
    readers = [_FORK.Process(target=_read, args=(channel, done)) for channel in channels]
    distinct = list(dict.fromkeys(channels))

    def wait_for_readers() -> None:
        for _ in readers:
            done.acquire()

    def move(item: Any, count: int) -> None:
        for each in [item] * count + [None]:
            for channel in distinct:
                channel.put(each)
        wait_for_readers()

    for reader in readers:
        reader.start()
    try:
        wait_for_readers()
        yield move
    finally:
        for reader in readers:
            reader.kill()
            reader.join()


def _peak_memory(client: shmtensor.Client, channel: Channel, item: Any) -> int:
    """With every reader as far behind as it may be."""
    with contextlib.ExitStack() as stack:
        readers: list[Any] = [channel]
        if isinstance(channel, shmtensor.Stream):
            readers = [stack.enter_context(channel.subscribe()) for _ in range(_READERS)]
        for _ in range(3):
            for _ in range(_DEPTH):
                channel.put(item)
            for reader in readers * _DEPTH:
                reader.get()
    assert channel.name
    return client.info(channel.name).nbytes


def _producers_seconds(move: Callable[[Any, int], None], item: Any) -> float:
    """CPU time for each item of a burst, which is so short that no put waits for room."""
    count = _DEPTH - 1
    began = time.thread_time()
    move(item, count)
    return (time.thread_time() - began) / count


def compare(client: shmtensor.Client, nbytes: int, count: int, target: str = "") -> None:
    item = np.ones(nbytes, np.uint8)
    stream: Channel = shmtensor.Stream(maxsize=_DEPTH, client=client)
    queues: list[Channel] = [shmtensor.Queue(_DEPTH, client=client) for _ in range(_READERS)]
    with _reading([stream] * _READERS) as to_stream, _reading(queues) as to_queues:
        movers = {f"{_READERS} queues": to_queues, "a stream": to_stream}
        times = race({name: partial(move, item, count) for name, move in movers.items()}, 7)
        report_pair(f"an item of {format_size(nbytes)}", times, target, count)
        bursts = {name: partial(_producers_seconds, move, item) for name, move in movers.items()}
        report_pair(
            f"the producer's CPU time, {format_size(nbytes)}", take_turns(bursts, 31), target
        )


def main() -> None:
    with private_daemon() as client:
        compare(client, 4 * KIB, 1000)
        compare(client, 588 * KIB, 300)
        compare(client, 6 * MIB, 100, ">= 3")
        item = np.ones(6 * MIB, np.uint8)
        stream = _peak_memory(client, shmtensor.Stream("s", maxsize=_DEPTH, client=client), item)
        queue = _peak_memory(client, shmtensor.Queue("q", maxsize=_DEPTH, client=client), item)
        what = f"memory with {_READERS} subscribers / one queue's {format_size(queue)}"
        report(what, [stream / queue], "<= 1.05")


if __name__ == "__main__":
    main()
