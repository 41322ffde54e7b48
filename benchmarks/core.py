"""`put` and `get` beside memcpy, safetensors and torch.multiprocessing."""

import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from functools import partial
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
    Times,
    delete_and_settle,
    first_get,
    private_daemon,
    race,
    read_every_page,
    report,
    report_pair,
    seconds_of,
    sizes_in,
    state_dict,
    take_turns,
)
from shmtensor._units import GIB, KIB, MIB

STRATEGIES = ("file_descriptor", "file_system")


def many_tensors(client: shmtensor.Client) -> None:
    for dtype in ("float32", "bfloat16"):
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
            tensors = state_dict(10_000, 10_000 * KIB, dtype)
            safetensors.torch.save_file(tensors, file.name)
            client.put("weights", tensors)
            del tensors
            turns = {
                "load_file": partial(seconds_of, partial(safetensors.torch.load_file, file.name)),
                "first get": partial(first_get, client, "weights"),
            }
            report_pair(f"10,000 tensors of 1 KiB, {dtype}", take_turns(turns, 21), ">= 5")
    client.delete("weights")
    client.delete("clone")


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
        "memcpy": lambda: np.copyto(target, source),
        "the new pages alone": pages_alone,
    }
    times = race(contestants, rounds=11, between=lambda: delete_and_settle(client))
    report_pair(f"1 GiB, {strategy}", times, "<= 1.5")

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = sizes_in("/proc/self/status")["VmHWM"]
    client.put("weights", tensors, strategy=strategy)
    growth = (sizes_in("/proc/self/status")["VmHWM"] - before) / GIB
    report(f"copies in the publisher at its peak, {strategy}", [growth], "<= 1.05")

    held = client.get("weights")
    read_every_page(held)
    huge = sizes_in("/proc/self/smaps_rollup")["ShmemPmdMapped"] / GIB
    report(f"share of a reader's mapping in huge pages, {strategy}", [huge], ">= 0.9")
    client.delete("weights")


def worker(client: shmtensor.Client, pipe: Connection) -> None:
    """Given a pickle, or nothing to mean a `get`: times reading every page, twice."""
    while True:
        message = pipe.recv_bytes()
        began = time.perf_counter()
        tensors = pickle.loads(message) if message else client.get("clone")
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

    client.clone("weights", "clone")
    for pipe, _ in pipes:
        ask(pipe)
    maps = [each for process in workers for each in psutil.Process(process.pid).memory_maps()]
    copies = sum(each.pss for each in maps if "shmtensor-" in each.path) / GIB
    report("copies held by 4 workers that have read every page", [copies], "<= 1.05")
    for pipe, _ in pipes:
        ask(pipe)

    pipe = pipes[0][0]
    for strategy in STRATEGIES:
        torch.multiprocessing.set_sharing_strategy(strategy)
        shared = {key: tensor.share_memory_() for key, tensor in state_dict(300, GIB).items()}
        times: Times = {"torch": [], "first get": [], "the reads alone": []}
        for _ in range(11):
            began = time.perf_counter()
            message = ForkingPickler.dumps(shared)  # the sender does this for every worker
            times["torch"].append(time.perf_counter() - began + ask(pipe, message)[0])
            ask(pipe)
            client.clone("weights", "clone")  # a new version, so that the get is a first one
            first, again = ask(pipe)
            times["first get"].append(first)
            times["the reads alone"].append(again)
            ask(pipe)
        report_pair(f"and reading each page of 1 GiB, torch's {strategy}", times, ">= 15")
        del shared
    for process in workers:
        process.terminate()


def main() -> None:
    with private_daemon() as client:
        serving = psutil.Process(client.stats().pid)
        resident = sum(each.memory_info().rss for each in [serving, *serving.parents()[:1]]) / MIB
        report("an idle daemon's resident MiB, with its supervisor", [resident], "<= 50")
        many_tensors(client)
        for strategy in STRATEGIES:
            put_beside_memcpy(client, strategy)
        readers(client)


if __name__ == "__main__":
    main()
