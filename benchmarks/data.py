"""Our DataLoader beside torch's, with 2 workers, and a SharedList beside a Python list."""

import itertools
import multiprocessing
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import torch.utils.data

import shmtensor
from benchmarks.measure import medians, private_daemon, report
from shmtensor._units import MIB
from shmtensor.data import DataLoader, SharedList


class Endless(torch.utils.data.Dataset[Any]):
    def __init__(self, sample: Callable[[], Any]) -> None:
        self.sample = sample

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> Any:
        return self.sample()


def decode(compressed: bytes) -> tuple[torch.Tensor, int]:
    """Inflate an image, as a PNG reader does, and normalise it."""
    pixels = np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(224, 224, 3)
    return torch.from_numpy((pixels.transpose(2, 0, 1).astype(np.float32, order="C") - 128) / 64), 0


def compare(
    client: shmtensor.Client,
    what: str,
    sample: Callable[[], Any],
    size: int,
    count: int,
    target: str,
) -> None:
    def take(batches: Iterator[Any]) -> None:
        for _ in itertools.islice(batches, count):
            pass

    # A turn is long beside the 4 batches that a loader prefetches during the other's.
    loaders = {
        "torch": torch.utils.data.DataLoader(Endless(sample), size, num_workers=2),
        "ours": DataLoader(Endless(sample), size, num_workers=2, client=client),
    }
    turns = {name: partial(take, iter(loader)) for name, loader in loaders.items()}
    seconds = medians(turns, rounds=5, between=lambda: time.sleep(0.3))
    rates = ", ".join(f"{name} {count / value:.0f}/s" for name, value in seconds.items())
    report(
        f"batches per second / torch's, {what}", seconds["torch"] / seconds["ours"], target, rates
    )


def read_three_times(records: Sequence[Any], results: Any) -> None:
    before = psutil.Process().memory_full_info().uss
    for _ in range(3):
        for index in range(len(records)):
            assert records[index]["label"] == index
    results.put(psutil.Process().memory_full_info().uss - before)


def growth(records: Sequence[Any], method: str) -> float:
    """The most private MiB that any of 4 workers gains."""
    context: Any = multiprocessing.get_context(method)
    results = context.Queue()
    workers = [context.Process(target=read_three_times, args=(records, results)) for _ in range(4)]
    for worker in workers:
        worker.start()
    most: int = max(results.get() for _ in workers)
    for worker in workers:
        worker.join()
    return most / MIB


def main() -> None:
    torch.set_num_threads(1)
    image = torch.rand(3, 224, 224)
    tiny = torch.rand(4)
    fields = {f"field{n}": torch.rand(16) for n in range(20)}
    compressed = zlib.compress(
        np.random.default_rng(0).integers(0, 32, 224 * 224 * 3, np.uint8).data
    )
    with private_daemon() as client:
        compare(client, "64x3x224x224 float32", lambda: (image, 0), 64, 100, ">= 8")
        compare(client, "dicts of 20 small tensors", lambda: fields, 32, 300, ">= 8")
        compare(client, "one tensor of 4 floats", lambda: tiny, 1, 2000, ">= 1")
        compare(client, "one string", lambda: "text", 1, 4000, "")
        compare(client, "64 images, each inflated", partial(decode, compressed), 64, 60, "")

        records = [{"path": f"images/{n}.jpg", "label": n, "box": [n, 1.5]} for n in range(500_000)]
        report("private MiB per worker, Python list, fork", growth(records, "fork"))
        shared = SharedList(records, client=client)
        del records
        list(shared[:: 4096 // 64])  # pages that one process alone has mapped count as private
        for method in ("fork", "spawn", "forkserver"):
            report(f"private MiB per worker, SharedList, {method}", growth(shared, method), "<= 10")


if __name__ == "__main__":
    main()
