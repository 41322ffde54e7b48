"""On cuda:0: attaching beside private loads, publishing, and copying from pinned memory."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection

import safetensors.torch
import torch

import shmtensor
from benchmarks.measure import delete_and_settle, in_ms, medians, private_daemon, report, state_dict
from shmtensor._units import MIB


def worker(client: shmtensor.Client, path: str, pipe: Connection) -> None:
    device = "cuda:0"
    torch.zeros(1, device=device)  # a worker's CUDA context is the same either way
    pipe.send(None)
    while way := pipe.recv():
        began = time.perf_counter()
        weights = (
            client.get("weights") if way == "attach" else safetensors.torch.load_file(path, device)
        )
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

    client.put("anchor", torch.ones(1), device="cuda:0")  # so that the keeper stays
    whole = torch.cat([tensor.flatten() for tensor in tensors.values()])
    publishing = {
        "one plain copy": lambda: to_gpu([whole]),
        "put": lambda: client.put("weights", tensors, device="cuda:0"),
    }
    seconds = medians(publishing, rounds=5, between=lambda: delete_and_settle(client))
    ratio = seconds["one plain copy"] / seconds["put"]
    report("publish rate / one plain host-to-device copy's", ratio, "", in_ms(seconds))

    client.put("host", tensors)
    pinned = client.get("host", pin=True)
    unpinned = client.get("host")
    copying = {
        "pinned": lambda: to_gpu(pinned.values()),
        "unpinned": lambda: to_gpu(unpinned.values()),
    }
    seconds = medians(copying, rounds=5)
    ratio = seconds["unpinned"] / seconds["pinned"]
    report("transfer rate, pinned / unpinned", ratio, "", in_ms(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the weights")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    print(torch.cuda.get_device_name(0))

    with private_daemon() as client, tempfile.NamedTemporaryFile() as file:
        tensors = state_dict(300, arguments.mib * MIB, torch.bfloat16)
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
        free = torch.cuda.mem_get_info()[0]
        for way in ("load", "attach"):
            if way == "attach":
                client.put("weights", tensors, device="cuda:0")
            times = []
            for _ in range(5):
                times += ask_each(way)
                used = (free - torch.cuda.mem_get_info()[0]) / MIB
                ask_each("let go")
            seconds[way] = statistics.median(times)
            what = "the keeper's context included" if way == "attach" else "private copies"
            report(f"device MiB, {len(pipes)} workers, {what}", used)
        report("private load / attach", seconds["load"] / seconds["attach"], "", in_ms(seconds))
        for pipe, process in zip(pipes, workers, strict=True):
            pipe.send("")
            process.join()
        transfers(client, tensors)


if __name__ == "__main__":
    main()
