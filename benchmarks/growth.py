"""How a job's time and peak memory grow at ten times its usual size. In proportion is 10.

    python -m benchmarks.growth [JOB ...]

Each turn has a new process and a new daemon. Memory is what is added once the job's inputs are
ready: their private pages and page tables, and shared pages. The last are read for the whole
machine, since a segment that nobody maps shows in no process. The page cache is left out.
"""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

import shmtensor
from benchmarks.identity import make_files
from benchmarks.measure import (
    as_time,
    private_daemon,
    ratios,
    report,
    seconds_of,
    sizes_in,
    state_dict,
    with_spread,
)
from benchmarks.peers import processes
from shmtensor import _identity
from shmtensor._units import KIB, MIB
from shmtensor.data import CachedDataset, SharedCache

ROUNDS = 3
USUAL_FILES = 100_000

Work = Callable[[], object]


class Job(NamedTuple):
    title: str  # with a place for the size
    usual: int
    prepare: Callable[[shmtensor.Client, int], Work]  # only the work that it returns is measured


class Photos(torch.utils.data.Dataset[tuple[Any, int]]):
    """Each sample is of CIFAR's size."""

    def __init__(self, names: Sequence[str]) -> None:
        self.records = [(name, number % 10) for number, name in enumerate(names)]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return np.full((3, 32, 32), index % 256, np.uint8), self.records[index][1]


def identity(paths: list[str], client: shmtensor.Client, count: int) -> Work:
    return partial(_identity.of, Photos(paths[:count]))


def cold_epoch(client: shmtensor.Client, count: int) -> Work:
    photos = Photos([f"photo {number}" for number in range(count)])
    cached: Any = CachedDataset(photos, "photos", max_bytes="4GiB", client=client)
    loader = torch.utils.data.DataLoader(cached, 64, shuffle=True)

    def epoch() -> None:
        assert sum(len(labels) for _, labels in loader) == count

    return epoch


def warm_epoch(client: shmtensor.Client, count: int) -> Work:
    epoch = cold_epoch(client, count)
    epoch()
    return epoch


def growing_cache(client: shmtensor.Client, count: int) -> Work:
    cache = SharedCache("values", max_bytes="4GiB", client=client)
    value = np.ones(147 * KIB, np.uint8)

    def fill() -> None:
        for key in range(count):
            cache[key] = value
        assert len(cache) == count

    return fill


def stream(client: shmtensor.Client, items: int = 500, subscribers: int = 4) -> Work:
    channel: shmtensor.Stream[Any] = shmtensor.Stream(client=client)
    readers = [channel.subscribe() for _ in range(subscribers)]
    frame = np.ones(147 * KIB, np.uint8)

    def deliver() -> None:
        for number in range(items):
            channel.put((frame, number))
            for reader in readers:
                assert reader.get()[1] == number

    return deliver


def backlog(client: shmtensor.Client, count: int) -> Work:
    queue: shmtensor.Queue[Any] = shmtensor.Queue(client=client)
    array = np.ones(4 * KIB, np.uint8)

    def fill_and_drain() -> None:
        for number in range(count):
            queue.put((array, number), timeout=10)
        for number in range(count):
            assert queue.get()[1] == number

    return fill_and_drain


def on_disk(client: shmtensor.Client, entries: int = 1, nbytes: int = 128 * KIB) -> Work:
    tensors = state_dict(16, nbytes)

    def put_and_get() -> None:
        for number in range(entries):
            client.put(f"entry/{number}", tensors, strategy="disk")
            assert client.get(f"entry/{number}").keys() == tensors.keys()

    return put_and_get


def model_of(mib: int) -> torch.nn.Module:
    """Its layers have 1 MiB each, and no two are equal."""
    model = torch.nn.Sequential()
    for number in range(mib):
        layer = torch.nn.Linear(512, 512, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(torch.full((512, 512), 1 / (512 + number)))
        model.append(layer)
    return model.eval()


def intern(client: shmtensor.Client, mib: int) -> Work:
    model = model_of(mib)

    def share() -> None:
        client.intern(model)
        assert not shmtensor.unshared(model)

    return share


def call_when_told(mib: int) -> None:
    """The program below `run`. A small model goes first, and pays for the imports."""
    torch.set_num_threads(1)
    for model in [model_of(2), model_of(mib)]:
        print("ready", flush=True)
        input()
        with torch.no_grad():
            model(torch.zeros(512))
        assert not shmtensor.unshared(model)
    print("done", flush=True)
    sys.stdin.read()  # it stays to be measured


def under_run(client: shmtensor.Client, mib: int) -> Work:
    command = [sys.executable, "-m", "shmtensor_ctl", f"--address={client.address}", "run"]
    command += ["--require", "--", sys.executable, "-c"]
    command += [f"from benchmarks import growth; growth.call_when_told({mib})"]
    program = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call(answer: str) -> None:
        assert program.stdout
        print(file=program.stdin, flush=True)
        assert program.stdout.readline().strip() == answer

    assert program.stdout
    program.stdout.readline()
    call("ready")
    return partial(call, "done")


def repeated_gets(client: shmtensor.Client, entries: int = 1, gets: int = 20) -> Work:
    names = [f"entry/{number}" for number in range(entries)]
    for name in names:
        client.put(name, state_dict(1, 128 * KIB))

    def get_each() -> None:
        for _ in range(gets):
            for name in names:
                client.get(name)

    return get_each


def deploys(client: shmtensor.Client, count: int) -> Work:
    model = model_of(4)
    client.put_module("policy", model, keep=2)
    follower = client.follow_module("policy", model_of(4))

    def deploy_each() -> None:
        for _ in range(count):
            version = client.put_module("policy", model, keep=2).version
            follower.refresh(min_version=version, wait=60)
            with follower.current() as (_, entry):
                assert entry.version == version
        follower.close()

    return deploy_each


def jobs(paths: list[str]) -> dict[str, Job]:
    return {
        "identity": Job(
            "the identity of a dataset of {} files", USUAL_FILES, partial(identity, paths)
        ),
        "cold": Job("a cold epoch of {} samples of 3 KiB", 5000, cold_epoch),
        "warm": Job("a warm epoch of {} samples of 3 KiB", 5000, warm_epoch),
        "cache": Job("a cache that grows to {} values of 147 KiB", 1000, growing_cache),
        "stream": Job("a stream of {} items of 147 KiB to 4 subscribers", 500, stream),
        "subscribers": Job(
            "a stream of 500 items of 147 KiB to {} subscribers",
            4,
            lambda client, count: stream(client, subscribers=count),
        ),
        "backlog": Job("a queue's backlog of {} items of 4 KiB", 5000, backlog),
        "disk-entries": Job("a put and a get of {} entries of 128 KiB on disk", 30, on_disk),
        "disk-bytes": Job(
            "a put and a get of {} MiB on disk",
            128,
            lambda client, mib: on_disk(client, nbytes=mib * MIB),
        ),
        "intern": Job("intern of a model of {} MiB", 256, intern),
        "run": Job("the first call of a model of {} MiB under run", 256, under_run),
        "gets": Job(
            "{} gets of one entry of 128 KiB",
            2000,
            lambda client, count: repeated_gets(client, gets=count),
        ),
        "get-entries": Job("20 gets of each of {} entries of 128 KiB", 20, repeated_gets),
        "deploys": Job("{} deploys of 4 MiB to a follower", 20, deploys),
    }


@contextlib.contextmanager
def daemon_with_a_disk() -> Iterator[shmtensor.Client]:
    with tempfile.TemporaryDirectory() as folder, private_daemon("--data-dir", folder) as client:
        yield client


def work_when_told(job: Job, size: int, pipe: Connection) -> None:
    with daemon_with_a_disk() as client:
        work = job.prepare(client, size)
        pipe.send(None)
        pipe.recv()
        pipe.send(seconds_of(work))
        pipe.recv()


def memory_of(family: Sequence[psutil.Process]) -> int:
    statuses = [sizes_in(f"/proc/{process.pid}/status") for process in family]
    private = sum(status["RssAnon"] + status["VmPTE"] for status in statuses)
    return private + sizes_in("/proc/meminfo")["Shmem"]


def turn(job: Job, size: int) -> tuple[float, float]:
    """The seconds, and the MiB that were added at the peak."""
    context = multiprocessing.get_context("fork")
    pipe, far_end = context.Pipe()
    process = context.Process(target=work_when_told, args=(job, size, far_end))
    process.start()
    far_end.close()
    pipe.recv()
    root = psutil.Process(process.pid)
    family = [root, *root.children(recursive=True)]
    before = memory_of(family)
    peak = before
    pipe.send(None)
    while not pipe.poll(0.01):
        peak = max(peak, memory_of(family))
    peak = max(peak, memory_of(family))
    seconds = pipe.recv()
    pipe.send(None)
    process.join()
    processes.end(family)  # or the program below `run` would free its memory in the next turn
    return seconds, (peak - before) / MIB


def measure(job: Job) -> None:
    # Once in this process, so that the forks have all of the job's imports.
    with daemon_with_a_disk() as client:
        job.prepare(client, 1)()
    sizes = (job.usual, 10 * job.usual)
    rounds = np.array([[turn(job, size) for size in sizes] for _ in range(ROUNDS)])
    seconds, mib = rounds.T.tolist()
    print(job.title.format(f"{sizes[0]:,}, then {sizes[1]:,}"))
    report("    growth of the time", ratios(seconds[1], seconds[0]))
    if min(mib[0]) >= 4:  # a ratio to less than that is noise
        report("    growth of the peak memory", ratios(mib[1], mib[0]))
    for size, times, peaks in zip(sizes, seconds, mib, strict=True):
        print(f"    {size:,}: {with_spread(times, as_time)}; peak MiB {with_spread(peaks)}")


def main() -> None:
    paths: list[str] = []
    known = jobs(paths)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"default: {' '.join(known)}")
    names = parser.parse_args().jobs or list(known)
    if not set(names) <= set(known):
        parser.error(f"the jobs are {', '.join(known)}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        if "identity" in names:
            paths += make_files(folder, 10 * USUAL_FILES)
        for name in names:
            measure(known[name])


if __name__ == "__main__":
    main()
