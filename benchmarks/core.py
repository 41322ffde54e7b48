"""`put` and `get` beside memcpy, safetensors and torch.multiprocessing."""

import mmap
import multiprocessing
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch

import shmtensor
from benchmarks.measure import (
    delete_and_settle,
    get_by_request,
    in_ms,
    medians,
    private_daemon,
    report,
    state_dict,
)
from shmtensor._units import GIB, MIB

STRATEGIES = ("file_descriptor", "file_system")


def get_beside_safetensors(client: shmtensor.Client, count: int, nbytes: int, target: str) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
            tensors = state_dict(count, nbytes, dtype)
            safetensors.torch.save_file(tensors, file.name)
            client.put("weights", tensors)
            del tensors
            contestants: dict[str, Callable[[], object]] = {
                "get": lambda: get_by_request(client, "weights"),
                "load_file": lambda: safetensors.torch.load_file(file.name),
            }
            seconds = medians(contestants, rounds=41)
        what = f"load_file / first get, {count:,} tensors, {nbytes // MIB} MiB, {dtype}"
        report(what, seconds["load_file"] / seconds["get"], target, in_ms(seconds))
    client.delete("weights")


def put_beside_memcpy(client: shmtensor.Client, strategy: Any) -> None:
    tensors = state_dict(300, GIB)
    source = np.ones(GIB, np.uint8)
    target = np.ones(GIB, np.uint8)

    def pages_alone() -> None:
        """The kernel's part of a put: it finds, zeroes and maps the pages. Nothing is copied."""
        with client.create("weights", GIB, torch.uint8, strategy=strategy):
            pass

    contestants: dict[str, Callable[[], object]] = {
        "put": lambda: client.put("weights", tensors, strategy=strategy),
        "its new pages alone": pages_alone,
        "memcpy": lambda: np.copyto(target, source),
    }
    seconds = medians(contestants, rounds=11, between=lambda: delete_and_settle(client))
    ratio = seconds["put"] / seconds["memcpy"]
    report(f"put / memcpy, 1 GiB, {strategy}", ratio, "<= 1.5", in_ms(seconds))

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _kib("/proc/self/status", "VmHWM")
    client.put("weights", tensors, strategy=strategy)
    growth = (_kib("/proc/self/status", "VmHWM") - before) * 1024 / GIB
    report(f"copies in the publisher at its peak, {strategy}", growth, "<= 1.05")

    held = client.get("weights")
    read_every_page(held)
    huge = _kib("/proc/self/smaps_rollup", "ShmemPmdMapped") * 1024 / GIB
    report(f"share of a reader's mapping in huge pages, {strategy}", huge, ">= 0.9")
    client.delete("weights")


def _kib(path: str, field: str) -> int:
    (line,) = (line for line in Path(path).read_text().splitlines() if line.startswith(field + ":"))
    return int(line.split()[1])


def read_every_page(tensors: dict[str, torch.Tensor]) -> None:
    for tensor in tensors.values():
        tensor.numpy().ravel()[:: mmap.PAGESIZE // tensor.itemsize].copy()


def worker(client: shmtensor.Client, pipe: Connection) -> None:
    """Given a pickle, or nothing to mean a first `get`: times reading every page, twice."""
    while True:
        message = pipe.recv_bytes()
        began = time.perf_counter()
        tensors = pickle.loads(message) if message else get_by_request(client, "weights")
        read_every_page(tensors)
        once = time.perf_counter()
        read_every_page(tensors)
        pipe.send((once - began, time.perf_counter() - once))
        pipe.recv_bytes()
        del tensors
        pipe.send(None)


def readers(client: shmtensor.Client) -> None:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(4)]
    workers = [context.Process(target=worker, args=(client, end), daemon=True) for _, end in pipes]
    for process in workers:
        process.start()
    client.put("weights", state_dict(300, GIB))

    def ask(pipe: Connection, message: bytes | memoryview = b"") -> Any:
        pipe.send_bytes(message)
        return pipe.recv()

    for pipe, _ in pipes:
        ask(pipe)
    maps = [each for process in workers for each in psutil.Process(process.pid).memory_maps()]
    copies = sum(each.pss for each in maps if "shmtensor-" in each.path) / GIB
    report("copies held by 4 workers that have read every page", copies, "<= 1.05")
    for pipe, _ in pipes:
        ask(pipe)

    pipe = pipes[0][0]
    for strategy in STRATEGIES:
        torch.multiprocessing.set_sharing_strategy(strategy)
        shared = {key: tensor.share_memory_() for key, tensor in state_dict(300, GIB).items()}
        ours = []
        theirs = []
        for _ in range(21):
            ours.append(ask(pipe))
            ask(pipe)
            began = time.perf_counter()
            message = ForkingPickler.dumps(shared)  # the sender does this for every worker
            theirs.append(time.perf_counter() - began + ask(pipe, message)[0])
            ask(pipe)
        first, again = np.median(ours, axis=0)
        seconds = {"torch": statistics.median(theirs), "get": first, "the reads alone": again}
        what = f"torch's {strategy} / first get, and reading each page of 1 GiB"
        report(what, seconds["torch"] / seconds["get"], ">= 15", in_ms(seconds))
        del shared
    for process in workers:
        process.terminate()
    client.delete("weights")


def main() -> None:
    with private_daemon() as client:
        serving = psutil.Process(client.stats().pid)
        resident = sum(each.memory_info().rss for each in [serving, *serving.parents()[:1]]) / MIB
        report("an idle daemon's resident MiB, with its supervisor", resident, "<= 50")
        get_beside_safetensors(client, 300, GIB, ">= 3")
        get_beside_safetensors(client, 10_000, 10_000 * 1024, ">= 5")
        for strategy in STRATEGIES:
            put_beside_memcpy(client, strategy)
        readers(client)


if __name__ == "__main__":
    main()
