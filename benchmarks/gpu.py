"""Attach time and device memory for N workers on cuda:0, beside private loads."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection

import safetensors.torch
import torch

import shmtensor
from benchmarks.measure import in_ms, private_daemon, report, state_dict
from shmtensor._segments import cuda
from shmtensor.sizes import MIB


def worker(client: shmtensor.Client, path: str, pipe: Connection) -> None:
    backend = cuda.runtime()
    backend.visible()
    device = "cuda:0" if isinstance(backend, cuda.Cuda) else "cpu"
    torch.zeros(1, device=device)  # a worker's CUDA context is the same either way
    pipe.send(None)
    while way := pipe.recv():
        began = time.perf_counter()
        weights = (
            client.get("weights") if way == "attach" else safetensors.torch.load_file(path, device)
        )
        backend.synchronize(0)
        pipe.send(time.perf_counter() - began)
        pipe.recv()
        del weights
        backend.collect()
        pipe.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the weights")
    arguments = parser.parse_args()
    backend, context = cuda.runtime(), multiprocessing.get_context("spawn")
    name = backend.visible()[0]
    print(torch.cuda.get_device_name(0) if isinstance(backend, cuda.Cuda) else "no GPU", name)

    with private_daemon() as client, tempfile.NamedTemporaryFile() as file:
        tensors = state_dict(300, arguments.mib * MIB, torch.bfloat16)
        safetensors.torch.save_file(tensors, file.name)
        pipes = []
        for _ in range(arguments.workers):
            ours, theirs = context.Pipe()
            context.Process(target=worker, args=(client, file.name, theirs), daemon=True).start()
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
        seconds, free = {}, backend.free_bytes(0)
        for way in ("load", "attach"):
            if way == "attach":
                client.put("weights", tensors, device="cuda:0")
            times = []
            for _ in range(5):
                times += ask_each(way)
                used = (free - backend.free_bytes(0)) / MIB
                ask_each("let go")
            seconds[way] = statistics.median(times)
            what = "the keeper's context included" if way == "attach" else "private copies"
            report(f"device MiB, {len(pipes)} workers, {what}", used)
        report("private load / attach", seconds["load"] / seconds["attach"], "", in_ms(seconds))


if __name__ == "__main__":
    main()
