"""Our Queue beside its peers: one producer, and one consumer that reads every page of each item.

It needs the `peers` extra. Each queue is 8 items deep.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import dejaq
import torch
import torch.multiprocessing
import zmq

import shmtensor
from benchmarks.measure import medians, private_daemon, report
from shmtensor._units import KIB, MIB, format_size

_DEPTH = 8
_FORK: Any = torch.multiprocessing.get_context("fork")
_TARGETS = {4 * KIB: (">= 5", ">= 0.67"), 588 * KIB: (">= 10", ">= 2"), 6 * MIB: (">= 8", ">= 2")}


class Ends(NamedTuple):
    open_put: Callable[[], Callable[[torch.Tensor], object]]  # called in the producer
    get: Callable[[], torch.Tensor]


def ours(client: shmtensor.Client) -> Ends:
    queue: shmtensor.Queue[torch.Tensor] = shmtensor.Queue(maxsize=_DEPTH, client=client)
    return Ends(lambda: queue.put, queue.get)


def of_torch(strategy: str) -> Ends:
    queue = _FORK.Queue(_DEPTH)

    def open_put() -> Callable[[torch.Tensor], object]:
        torch.multiprocessing.set_sharing_strategy(strategy)
        # Its put moves a storage into shared memory, once. So each item must be a new tensor there,
        # and this is the one copy that the others make too.
        return lambda item: queue.put(_shared_like(item).copy_(item))

    return Ends(open_put, queue.get)


def _shared_like(item: torch.Tensor) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared(item.nbytes)
    return torch.empty(0, dtype=item.dtype).set_(storage)


def of_zmq(address: str) -> Ends:
    pull: Any = zmq.Context.instance().socket(zmq.PULL)
    pull.rcvhwm = _DEPTH
    pull.bind(address)

    def open_put() -> Callable[[torch.Tensor], object]:
        push: Any = zmq.Context().socket(zmq.PUSH)
        push.sndhwm = _DEPTH
        push.connect(address)
        return lambda item: push.send_multipart([b"float64", item.numpy()], copy=False)

    def get() -> torch.Tensor:
        return torch.frombuffer(pull.recv_multipart(copy=False)[1].buffer, dtype=torch.float64)

    return Ends(open_put, get)


def of_dejaq(nbytes: int) -> Ends:
    queue = dejaq.DejaQueue(buffer_bytes=_DEPTH * (nbytes + KIB))
    return Ends(lambda: lambda item: queue.put(item.numpy()), lambda: torch.from_numpy(queue.get()))


@contextlib.contextmanager
def producing(ends: Ends, nbytes: int) -> Iterator[Callable[[int], list[float]]]:
    """Gives a function that moves so many items, and returns how long each was on its way."""
    orders, theirs = _FORK.Pipe()

    def produce() -> None:
        put = ends.open_put()
        item = torch.ones(nbytes // 8, dtype=torch.float64)
        stamp = item.numpy()
        for count in iter(theirs.recv, 0):
            stamp[0] = time.perf_counter()
            for _ in range(count):
                put(item)

    def consume(count: int) -> list[float]:
        orders.send(count)
        waits = []
        for _ in range(count):
            values = ends.get().numpy()
            values[:: 4 * KIB // 8].sum()
            waits.append(time.perf_counter() - values[0])
        return waits

    producer = _FORK.Process(target=produce)
    producer.start()
    try:
        yield consume
    finally:
        orders.send(0)
        producer.join()


def compare(client: shmtensor.Client, folder: str, nbytes: int, count: int) -> None:
    size = format_size(nbytes)
    with contextlib.ExitStack() as stack:
        queues = {
            "ours": ours(client),
            "torch fd": of_torch("file_descriptor"),
            "torch fs": of_torch("file_system"),
            "dejaq": of_dejaq(nbytes),
            "pyzmq": of_zmq(f"ipc://{folder}/{nbytes}"),
        }
        movers = {
            name: stack.enter_context(producing(ends, nbytes)) for name, ends in queues.items()
        }
        seconds = medians({name: partial(move, count) for name, move in movers.items()}, rounds=5)
        waits = {name: [move(1)[0] for _ in range(300)] for name, move in movers.items()}
    detail = ", ".join(f"{name} {value / count * 1e6:.0f} us" for name, value in seconds.items())
    best_torch = min(seconds["torch fd"], seconds["torch fs"])
    best_other = min(seconds["dejaq"], seconds["pyzmq"])
    over_torch, over_others = _TARGETS[nbytes]
    report(f"items per second / torch's, {size}", best_torch / seconds["ours"], over_torch, detail)
    report(
        f"items per second / the best other's, {size}", best_other / seconds["ours"], over_others
    )
    for name, each in waits.items():
        p99 = statistics.quantiles(each, n=100)[98] * 1e6
        median = statistics.median(each) * 1e6
        report(f"median us for one item, {name}, {size}", median, detail=f"p99 {p99:.0f}")


def main() -> None:
    torch.set_num_threads(1)
    with private_daemon() as client, tempfile.TemporaryDirectory() as folder:
        for nbytes, count in ((4 * KIB, 2000), (588 * KIB, 600), (6 * MIB, 100)):
            compare(client, folder, nbytes, count)


if __name__ == "__main__":
    main()
