"""Loading a cached 1 GiB safetensors file: its time beside memcpy, and its private memory."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import shmtensor
from benchmarks.measure import (
    delete_and_settle,
    private_daemon,
    race,
    ratios,
    report,
    report_times,
    sizes_in,
    state_dict,
)
from shmtensor._units import GIB, MIB


def time_beside_memcpy(client: shmtensor.Client, path: Path, count: int) -> None:
    source = np.ones(GIB, np.uint8)
    target = np.ones(GIB, np.uint8)

    def private_copy(dtype: torch.dtype) -> object:
        return [each.to(dtype, copy=True) for each in safetensors.torch.load_file(path).values()]

    contestants: dict[str, Callable[[], object]] = {
        "memcpy": lambda: np.copyto(target, source),
        "load": lambda: client.put_checkpoint("weights", path, progress=False),
        "load bf16": lambda: client.put_checkpoint("weights", path, dtype="bf16", progress=False),
    }
    times = race(contestants, rounds=9, between=lambda: delete_and_settle(client))
    # Apart from the others, which gigabytes of freed private memory would disturb.
    times |= race(
        {
            "private": lambda: private_copy(torch.float32),
            "private bf16": lambda: private_copy(torch.bfloat16),
        },
        rounds=3,
    )
    for what, ours, theirs, target_ratio in (
        ("load / memcpy", "load", "memcpy", "<= 3"),
        ("load as bfloat16 / memcpy", "load bf16", "memcpy", "<= 3"),
        ("load / load_file and a copy", "load", "private", ""),
        ("load as bfloat16 / load_file and a cast", "load bf16", "private bf16", ""),
    ):
        report(f"{what}, {count} tensors", ratios(times[ours], times[theirs]), target_ratio)
    report_times(times)


def _load_when_told(client: shmtensor.Client, path: Path, dtype: str, pipe: Connection) -> None:
    pipe.send(None)
    pipe.recv()
    client.put_checkpoint("weights", path, dtype=dtype or None, progress=False)
    pipe.send(None)
    pipe.recv()


def _private_bytes(pid: int | None) -> int:
    return sizes_in(f"/proc/{pid}/status")["RssAnon"]


def peak_private_memory(client: shmtensor.Client, path: Path, count: int, dtype: str) -> None:
    """Sampled from outside a fresh process: the kernel's own peak counts shared pages too."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    loader = context.Process(target=_load_when_told, args=(client, path, dtype, far_end))
    loader.start()
    far_end.close()
    pipe.recv()
    peak = before = _private_bytes(loader.pid)
    pipe.send(None)
    while not pipe.poll(0.001):
        peak = max(peak, _private_bytes(loader.pid))
    pipe.send(None)
    loader.join()
    what = f"peak private MiB of a load{f' as {dtype}' if dtype else ''}, {count} tensors"
    report(what, [(peak - before) / MIB], f"<= {GIB // count // MIB + 64}")
    client.delete("weights")


def main() -> None:
    with private_daemon() as client, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        for count in (300, 2):
            safetensors.torch.save_file(state_dict(count, GIB), path)
            os.sync()  # so that no writeback runs beside the timing
            time_beside_memcpy(client, path, count)
            for dtype in ("", "bfloat16"):
                peak_private_memory(client, path, count, dtype)


if __name__ == "__main__":
    main()
