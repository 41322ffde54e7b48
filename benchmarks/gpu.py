"""On cuda:0: attaching and publishing under each strategy, and copying from pinned memory."""

import argparse
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Final

import safetensors.torch
import torch

import shmtensor
from benchmarks.measure import (
    delete_and_settle,
    private_daemon,
    race,
    report,
    report_pair,
    state_dict,
)
from shmtensor._units import MIB

STRATEGIES: Final = ("cuda_vmm", "cuda_ipc")


def worker(client: shmtensor.Client, path: str, pipe: Connection) -> None:
    device = "cuda:0"
    torch.zeros(1, device=device)  # a worker's CUDA context is the same either way
    pipe.send(None)
    for way in iter(pipe.recv, ""):
        began = time.perf_counter()
        weights = safetensors.torch.load_file(path, device) if way == "load" else client.get(way)
        torch.cuda.synchronize()
        pipe.send(time.perf_counter() - began)
        pipe.recv()
        del weights
        torch.cuda.empty_cache()
        pipe.send(None)


def transfers(client: shmtensor.Client, tensors: dict[str, torch.Tensor]) -> None:
    def to_gpu(sources: Iterable[torch.Tensor]) -> object:
        copies = [source.to("cuda:0", non_blocking=True) for source in sources]
        torch.cuda.synchronize()
        return copies

    # This entry makes the keeper stay.
    client.put("anchor", torch.ones(1), device="cuda:0", strategy="cuda_ipc")
    whole = torch.cat([tensor.flatten() for tensor in tensors.values()])
    for strategy in STRATEGIES:
        put = functools.partial(client.put, "weights", tensors, device="cuda:0", strategy=strategy)
        publishing: dict[str, Callable[[], object]] = {
            "one plain copy": lambda: to_gpu([whole]),
            "put": put,
        }
        times = race(publishing, rounds=5, between=lambda: delete_and_settle(client))
        report_pair(f"host to device, {strategy}", times)

    client.put("host", tensors)
    pinned = client.get("host", pin=True)
    unpinned = client.get("host")
    copying = {
        "unpinned": lambda: to_gpu(unpinned.values()),
        "pinned": lambda: to_gpu(pinned.values()),
    }
    report_pair("host to device", race(copying, rounds=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the weights")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    print(torch.cuda.get_device_name(0))

    with private_daemon() as client, tempfile.NamedTemporaryFile() as file:
        tensors = state_dict(300, arguments.mib * MIB, "bfloat16")
        safetensors.torch.save_file(tensors, file.name)
        pipes = []
        workers = []
        for _ in range(arguments.workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=worker, args=(client, file.name, theirs), daemon=True)
            process.start()
            workers.append(process)
            theirs.close()
            pipes.append(ours)

        def ask_each(message: str) -> list[float]:
            answers = []
            for pipe in pipes:
                pipe.send(message)
                answers.append(pipe.recv())
            return answers

        for pipe in pipes:
            pipe.recv()
        seconds = {}
        for strategy in (None, *STRATEGIES):
            way = strategy or "load"
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
            if strategy:
                client.put(way, tensors, device="cuda:0", strategy=strategy)
            times = []
            for _ in range(5):
                times += ask_each(way)
                used = (free - torch.cuda.mem_get_info()[0]) / MIB
                ask_each("let go")
            seconds[way] = times
            what = {"load": "private copies", "cuda_ipc": "cuda_ipc and its keeper"}.get(way, way)
            report(f"device MiB, {len(pipes)} workers, {what}", [used])
        for strategy in STRATEGIES:
            report_pair(strategy, {"private load": seconds["load"], "attach": seconds[strategy]})
            client.delete(strategy)
        for pipe, process in zip(pipes, workers, strict=True):
            pipe.send("")
            process.join()
        transfers(client, tensors)


if __name__ == "__main__":
    main()
