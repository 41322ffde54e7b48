"""What the benchmarks share: a private daemon, interleaved timing, and figures with their spread.

It imports torch only when asked for tensors, since many of its users' processes need none.
"""

import contextlib
import mmap
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import shmtensor
from shmtensor._entries import read
from shmtensor._frameworks import Framework, trees
from shmtensor._units import KIB
from shmtensor._wire.commands import Get

Times = dict[str, list[float]]  # each contestant's seconds, round by round
Turn = Callable[[], float]  # it gets ready, times its own work, and returns the seconds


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


def state_dict(count: int, nbytes: int, dtype: str = "float32") -> dict[str, Any]:
    """`count` matrices of `nbytes` in all."""
    import torch

    kind = getattr(torch, dtype)
    rows = nbytes // count // kind.itemsize // 64
    return {f"layers.{n}.weight": torch.full((rows, 64), n % 7, dtype=kind) for n in range(count)}


def read_every_page(tensors: Mapping[str, Any]) -> None:
    for tensor in tensors.values():
        tensor.numpy().ravel()[:: mmap.PAGESIZE // tensor.itemsize].copy()


def sizes_in(path: str) -> dict[str, int]:
    """The fields of a file in /proc that are sizes, in bytes."""
    lines = (line.split() for line in Path(path).read_text().splitlines() if line.endswith(" kB"))
    return {name.rstrip(":"): int(kib) * KIB for name, kib, _ in lines}


def delete_and_settle(client: shmtensor.Client, name: str = "weights") -> None:
    if client.list(name):
        client.delete(name)
        client.put("settle", state_dict(1, KIB))  # returns once the daemon has freed the pages


def get_by_request(client: shmtensor.Client, name: str, framework: Framework = "torch") -> Any:
    """A get that asks the daemon every time, which a repeated `client.get` does not."""
    tree, _ = trees.view(read.acquire(client.connection, Get(name)), trees.Viewing(None, framework))
    return tree


def first_get(client: shmtensor.Client, name: str) -> float:
    """The seconds for a `get` of a new version: a clone, read warm as a cached file is."""
    for _ in range(2):
        client.clone(name, "clone")
        seconds = seconds_of(partial(client.get, "clone"))
    return seconds


def seconds_of(work: Callable[[], object]) -> float:
    """Freeing the result is not timed."""
    began = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - began
    del result
    return seconds


def take_turns(
    turns: Mapping[str, Turn],
    rounds: int,
    between: Callable[[], object] = lambda: None,
    *,
    alternate: bool = False,
) -> Times:
    """One more round warms them up. With `alternate`, every other round runs backwards."""
    times: Times = {name: [] for name in turns}
    for number in range(rounds + 1):
        for name in list(turns)[:: -1 if alternate and number % 2 else 1]:
            times[name].append(turns[name]())
            between()
    return {name: seconds[1:] for name, seconds in times.items()}


def race(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int,
    between: Callable[[], object] = lambda: None,
) -> Times:
    """As `take_turns`, where all of each call is timed."""
    turns = {name: partial(seconds_of, work) for name, work in contestants.items()}
    return take_turns(turns, rounds, between)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """One for each round that both took part in."""
    return [one / other for one, other in zip(above, below, strict=False)]


def as_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def as_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{as_number(seconds)} s"
    if seconds >= 1e-3:
        return f"{as_number(seconds * 1e3)} ms"
    return f"{as_number(seconds * 1e6)} us"


def with_spread(samples: Sequence[float], show: Callable[[float], str] = as_number) -> str:
    """The median, and then the quartiles, or the range if there are fewer than 7 samples."""
    median = show(statistics.median(samples))
    if len(samples) == 1:
        return f"{median} (one reading)"
    if len(samples) < 7:
        return f"{median} ({show(min(samples))} to {show(max(samples))}, range of {len(samples)})"
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{median} ({show(low)} to {show(high)}, quartiles of {len(samples):,})"


def report(what: str, samples: Sequence[float], target: str = "") -> None:
    """`target` is like '>= 3', and is for the median."""
    verdict = ""
    if target:
        sign, bound = target.split()
        median = statistics.median(samples)
        met = median >= float(bound) if sign == ">=" else median <= float(bound)
        verdict = f"; {target} {'met' if met else 'MISSED'}"
    print(f"{what}: {with_spread(samples)}{verdict}", flush=True)


def report_times(times: Times, calls: int = 1) -> None:
    """The times behind the ratios above them, for each of the `calls` that a turn makes."""
    for name, seconds in times.items():
        print(f"    {name}: {with_spread([each / calls for each in seconds], as_time)}", flush=True)


def report_pair(what: str, times: Times, target: str = "", calls: int = 1) -> None:
    """The first contestant's time over the second's, and then everybody's time."""
    above, below, *_ = times
    report(f"{above} / {below}, {what}", ratios(times[above], times[below]), target)
    report_times(times, calls)
