"""`update` beside `put`, clones and rollbacks, and the time until 4 workers serve new weights."""

import itertools
import multiprocessing
import random
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import shmtensor
from benchmarks.measure import (
    Times,
    delete_and_settle,
    private_daemon,
    race,
    ratios,
    read_every_page,
    report,
    report_pair,
    report_times,
    seconds_of,
    state_dict,
)
from shmtensor._units import GIB

COUNT = 300


def one_percent(tensors: dict[str, Any], draw: random.Random) -> dict[str, Any]:
    return {key: tensors[key] for key in draw.sample(list(tensors), len(tensors) // 100)}


def update_beside_put(client: shmtensor.Client, tensors: dict[str, Any]) -> None:
    draw = random.Random(0)
    keys = list(tensors)
    patterns: dict[str, Callable[[int], dict[str, Any]]] = {
        "at random": lambda _: one_percent(tensors, draw),
        "each in turn": lambda step: {key: tensors[key] for key in keys[step * 3 : step * 3 + 3]},
        "the same": lambda _: {key: tensors[key] for key in keys[:3]},
    }
    for pattern, changed in patterns.items():
        times: Times = {"put": [], "update": []}
        entries = []
        for _ in range(5):
            delete_and_settle(client)
            times["put"].append(seconds_of(partial(client.put, "weights", tensors)))
            began = time.perf_counter()
            entries += [client.update("weights", changed(step)) for step in range(100)]
            times["update"].append((time.perf_counter() - began) / 100)
        report_pair(f"1% of 1 GiB, {pattern}", times, ">= 10")
        held = max(entry.bytes_by_device["cpu"] / entry.nbytes for entry in entries)
        segments = max(len(entry.segments) for entry in entries)
        print(f"    up to {held:.2f} copies, in {segments} segments")


def clones_and_rollbacks(client: shmtensor.Client, tensors: dict[str, Any]) -> None:
    draw = random.Random(0)
    client.put("base", tensors, keep=2)
    client.update("base", one_percent(tensors, draw))
    contestants = {
        "clone": lambda: client.clone("base", "alias"),
        "rollback": lambda: client.rollback("base"),
    }
    for what, seconds in race(contestants, rounds=41).items():
        report(f"ms for a {what} of 1 GiB", [each * 1000 for each in seconds], "<= 10")
    for tenant in range(10):
        client.clone("base", f"tenant/{tenant}")
        client.update(f"tenant/{tenant}", one_percent(tensors, draw))
    held = client.stats().used_bytes / GIB
    report("copies held by a base and 10 clones that each changed 1%", [held], "<= 1.15")
    for name in ("base", "alias", *(f"tenant/{tenant}" for tenant in range(10))):
        client.delete(name)


def local_check(client: shmtensor.Client) -> None:
    with client.follow("weights") as follower:
        seconds = timeit.repeat(follower.current, number=100_000, repeat=7)
    report("microseconds for follow().current()", [each * 10 for each in seconds], "<= 2")


def module_of(tensors: dict[str, Any]) -> torch.nn.Module:
    with shmtensor.empty_parameters():
        layers = [torch.nn.Linear(t.shape[1], t.shape[0], bias=False) for t in tensors.values()]
    return torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)})


def pushing_a_module(client: shmtensor.Client, tensors: dict[str, Any]) -> None:
    """The cost of finding the 1% that has changed, in a trainer's own weights and in bound ones."""
    client.put("weights", tensors)
    private = module_of(tensors)
    private.load_state_dict({key: each.clone() for key, each in tensors.items()}, assign=True)
    trainers = {"its own weights": private, "bound": client.bind("weights", module_of(tensors))}

    def push(trainer: torch.nn.Module) -> None:
        for parameter in list(trainer.parameters())[: COUNT // 100]:
            parameter.data += 1
        client.update("weights", trainer)

    for kind, trainer in trainers.items():
        contestants: dict[str, Callable[[], object]] = {
            "put_module": partial(client.put_module, "whole", trainer),
            "update": partial(push, trainer),
        }
        times = race(contestants, 5, between=partial(delete_and_settle, client, "whole"))
        report_pair(f"with 1% changed, {kind}", times)


def worker(client: shmtensor.Client, pipe: Connection) -> None:
    """Told a path it loads that file, and told a number it waits to be serving that version."""
    torch.set_num_threads(1)
    follower = client.follow_module("weights", module_of(client.get("weights")))
    loading = module_of(client.get("weights"))
    while True:
        pipe.send(None)
        task, read = pipe.recv()
        if isinstance(task, Path):
            loading.load_state_dict(safetensors.torch.load_file(task), assign=True)
            if read:
                read_every_page(loading.state_dict())
            continue
        follower.refresh(min_version=task, wait=None)
        with follower.current() as (model, _):
            if read:
                read_every_page(model.state_dict())


def rollout(client: shmtensor.Client, tensors: dict[str, Any], folder: Path) -> None:
    context = multiprocessing.get_context("spawn")
    draw = random.Random(0)
    serials = itertools.count()
    pipes = [context.Pipe() for _ in range(4)]
    workers = [context.Process(target=worker, args=(client, end), daemon=True) for _, end in pipes]
    for process, (pipe, _) in zip(workers, pipes, strict=True):
        process.start()
        pipe.recv()

    def until_all_serve(task: Path | int, read: bool) -> None:
        for pipe, _ in pipes:
            pipe.send((task, read))
        for pipe, _ in pipes:
            pipe.recv()

    def by_file(read: bool) -> None:
        """To a new name, since ext4 starts to write out a file that replaces another."""
        path = folder / str(next(serials))
        safetensors.torch.save_file(tensors, path)
        until_all_serve(path, read)

    def between() -> None:
        for path in folder.iterdir():
            path.unlink()
        time.sleep(0.05)

    def by_update(everything: bool, read: bool) -> None:
        changed = tensors if everything else one_percent(tensors, draw)
        until_all_serve(client.update("weights", changed).version, read)

    for read in (False, True):
        contestants: dict[str, Callable[[], object]] = {
            "file": partial(by_file, read),
            "all": partial(by_update, True, read),
            "1%": partial(by_update, False, read),
        }
        times = race(contestants, rounds=7, between=between)
        then = ", and have read every page" if read else ""
        for changed, target in (("all", ">= 2"), ("1%", ">= 20")):
            what = f"file / update of {changed}, until 4 serve it{then}"
            report(what, ratios(times["file"], times[changed]), "" if read else target)
        report_times(times)
    for process in workers:
        process.terminate()


def main() -> None:
    tensors = state_dict(COUNT, GIB)
    with private_daemon() as client, tempfile.TemporaryDirectory() as folder:
        clones_and_rollbacks(client, tensors)
        update_beside_put(client, tensors)
        pushing_a_module(client, tensors)
        local_check(client)
        rollout(client, tensors, Path(folder))


if __name__ == "__main__":
    main()
