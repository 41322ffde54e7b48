"""Our Queue beside its peers: one producer, and one consumer that reads every page of each item.

It needs the `peers` extra. Each queue is 8 items deep. Against iceoryx2, it also times a put and a
get in one thread, which is the cost of the two calls with no scheduler between them.
"""

import contextlib
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import dejaq
import iceoryx2
import numpy as np
import torch
import torch.multiprocessing
import zmq

import shmtensor
from benchmarks.measure import private_daemon, race, ratios, report, report_pair, report_times
from shmtensor._units import KIB, MIB, format_size

_DEPTH = 8
_FORK: Any = torch.multiprocessing.get_context("fork")


class Case(NamedTuple):
    nbytes: int
    items: int  # in one round
    over_torch: str
    over_python: str  # over the better of dejaq and pyzmq
    over_iceoryx: str  # in one thread


_CASES = [
    Case(4 * KIB, 2000, ">= 5", ">= 1", ">= 0.5"),
    Case(588 * KIB, 600, ">= 10", ">= 2", ">= 0.77"),
    Case(6 * MIB, 100, ">= 8", ">= 2", ">= 0.87"),
]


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


class Iceoryx:
    """One service of iceoryx2's, and the event that its consumer sleeps on."""

    def __init__(self, folder: str, name: str, nbytes: int) -> None:
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        config = iceoryx2.config.default()
        config.global_cfg.root_path = iceoryx2.Path.new(folder)
        self._node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
        self._nbytes = nbytes
        service = iceoryx2.ServiceName.new(f"{name}-{nbytes}")
        builder = self._node.service_builder(service)
        items = builder.publish_subscribe(iceoryx2.Slice[ctypes.c_uint8]).max_subscribers(1)
        # Without overflow, a full queue holds up its producer, as the others do.
        items = items.subscriber_max_buffer_size(_DEPTH).enable_safe_overflow(False)
        self._items = items.open_or_create()
        self._event = self._node.service_builder(service).event().open_or_create()

    def open_put(self) -> Callable[[int], None]:
        """Its function takes the address of an item."""
        nbytes = self._nbytes
        publisher = self._items.publisher_builder().initial_max_slice_len(nbytes).create()
        notifier = self._event.notifier_builder().create()

        def put(address: int) -> None:
            loan = publisher.loan_slice_uninit(nbytes)
            ctypes.memmove(loan.payload_ptr, address, nbytes)
            loan.assume_init().send()
            notifier.notify()

        return put

    def open_get(self, *, always_waits: bool) -> Callable[[], Any]:
        """Its function gives an array, which is valid until the next call."""
        subscriber = self._items.subscriber_builder().create()
        listener = self._event.listener_builder().create()
        at: Any = (ctypes.c_uint8 * self._nbytes).from_address
        sample: Any = None

        def get() -> Any:
            nonlocal sample
            if sample is not None:
                sample.delete()
            sample = None if always_waits else subscriber.receive()
            while sample is None:
                listener.blocking_wait()
                sample = subscriber.receive()
            return np.frombuffer(at(sample.payload_ptr), np.float64)

        return get


def of_iceoryx(folder: str, nbytes: int) -> Ends:
    get = Iceoryx(folder, "processes", nbytes).open_get(always_waits=False)

    def open_put() -> Callable[[torch.Tensor], object]:
        put = Iceoryx(folder, "processes", nbytes).open_put()
        return lambda item: put(item.data_ptr())

    return Ends(open_put, lambda: torch.from_numpy(get()))


def in_one_thread(client: shmtensor.Client, folder: str, case: Case) -> None:
    item = np.ones(case.nbytes // 8)
    tensor = torch.from_numpy(item)
    address = item.ctypes.data
    queue: shmtensor.Queue[Any] = shmtensor.Queue(_DEPTH, client=client)
    service = Iceoryx(folder, "thread", case.nbytes)
    get = service.open_get(always_waits=True)
    put = service.open_put()

    def with_ours(value: Any) -> None:
        for _ in range(case.items // 4):
            queue.put(value)
            queue.get()

    def with_reserve() -> None:
        for _ in range(case.items // 4):
            with queue.reserve(item.shape, item.dtype):
                pass
            queue.get()

    def with_iceoryx() -> None:
        for _ in range(case.items // 4):
            put(address)
            get()

    contestants: dict[str, Callable[[], None]] = {
        "iceoryx2": with_iceoryx,
        "ours": partial(with_ours, item),
        "ours with a torch tensor": partial(with_ours, tensor),
        "reserve with no filling": with_reserve,
    }
    what = f"a put and a get in one thread, {format_size(case.nbytes)}"
    report_pair(what, race(contestants, rounds=21), case.over_iceoryx, case.items // 4)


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


def between_processes(client: shmtensor.Client, folder: str, case: Case) -> None:
    nbytes, count, *_ = case
    size = format_size(nbytes)
    with contextlib.ExitStack() as stack:
        queues = {
            "ours": ours(client),
            "torch fd": of_torch("file_descriptor"),
            "torch fs": of_torch("file_system"),
            "dejaq": of_dejaq(nbytes),
            "pyzmq": of_zmq(f"ipc://{folder}/{nbytes}"),
            "iceoryx2": of_iceoryx(folder, nbytes),
        }
        movers = {
            name: stack.enter_context(producing(ends, nbytes)) for name, ends in queues.items()
        }
        times = race({name: partial(move, count) for name, move in movers.items()}, rounds=5)
        waits = {name: [move(1)[0] for _ in range(300)] for name, move in movers.items()}
    for rivals, target in (
        (["iceoryx2"], ""),
        (["dejaq", "pyzmq"], case.over_python),
        (["torch fd", "torch fs"], case.over_torch),
    ):
        best = min(rivals, key=lambda name: statistics.median(times[name]))
        what = f"{best} / ours, an item between two processes, {size}"
        report(what, ratios(times[best], times["ours"]), target)
    report_times(times, count)
    for name, seconds in waits.items():
        p99 = statistics.quantiles(seconds, n=100)[98] * 1e6
        report(
            f"us for a lone item, {name}, {size}, p99 {p99:.0f}", [each * 1e6 for each in seconds]
        )


def main() -> None:
    torch.set_num_threads(1)
    with private_daemon() as client, tempfile.TemporaryDirectory() as folder:
        for case in _CASES:
            in_one_thread(client, folder, case)
        for case in _CASES:
            between_processes(client, folder, case)


if __name__ == "__main__":
    main()
