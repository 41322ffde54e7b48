"""What the benchmarks share: a private daemon, interleaved timing, and the table of results."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import shmtensor
from shmtensor._entries import read
from shmtensor._frameworks import Framework, trees
from shmtensor._wire.commands import Get


@contextlib.contextmanager
def private_daemon(*flags: str) -> Iterator[shmtensor.Client]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "shmtensord", "--address", folder, *flags]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                with shmtensor.connect(folder, timeout=60) as client:
                    yield client
            finally:
                daemon.terminate()


def state_dict(count: int, nbytes: int, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """`count` matrices of `nbytes` in all."""
    rows = nbytes // count // dtype.itemsize // 64
    return {f"layers.{n}.weight": torch.full((rows, 64), n % 7, dtype=dtype) for n in range(count)}


def delete_and_settle(client: shmtensor.Client, name: str = "weights") -> None:
    if client.list(name):
        client.delete(name)
        client.put("settle", torch.ones(1))  # returns once the daemon has freed the pages


def get_by_request(client: shmtensor.Client, name: str, framework: Framework = "torch") -> Any:
    """What a first `get` does. A repeated `client.get` would not ask the daemon at all."""
    tree, _ = trees.view(read.acquire(client.connection, Get(name)), trees.Viewing(None, framework))
    return tree


def medians(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int,
    between: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Median seconds, taking turns, after one round of warm-up. Freeing a result is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            began = time.perf_counter()
            result = work()
            times[name].append(time.perf_counter() - began)
            del result
            between()
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def report(what: str, figure: float, target: str = "", detail: str = "") -> None:
    """`target` is like '>= 3'."""
    verdict = ""
    if target:
        sign, bound = target.split()
        met = figure >= float(bound) if sign == ">=" else figure <= float(bound)
        verdict = f"{target} {'met' if met else 'MISSED'}"
    print(f"{what:<64}{figure:>8.2f}  {verdict:<16}{detail}", flush=True)


def in_ms(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value * 1000:.4g} ms" for name, value in seconds.items())
