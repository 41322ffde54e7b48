"""The basic calls beside safetensors: with the client and the daemon on one core, and on any.

On some VMs, waking another core costs more than reading a small file. So the targets are for one
core. The files are on a tmpfs, where they are fastest. Each figure is the median of the rounds'
ratios, with their quartiles. The last result of every turn is checked.

A *first* get is of a version that this process has not got, and asks the daemon. A *repeated* get
asks nothing. The process remembers a few manifests, which an entry's versions usually share; the
rows with *new keys* go without that.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file, save_file

import shmtensor
from benchmarks.measure import (
    Turn,
    first_get,
    get_by_request,
    private_daemon,
    report_pair,
    state_dict,
    take_turns,
)
from shmtensor._units import GIB, KIB

ROUNDS = 9
CALLS = 100  # small ones, back to back, in each turn
MANY = 400
CROWD_ENTRIES = 5000
CROWD_CLIENTS = 500

Tree = dict[str, torch.Tensor]
Pair = dict[str, Turn]  # the first one's time is divided by the second's

_serials = itertools.count()


def timed(call: Callable[[Any], Any], arguments: Sequence[Any]) -> tuple[float, Any]:
    """The seconds for each call, and the last result. Freeing the other results is timed too."""
    began = time.perf_counter()
    for argument in arguments:
        result = call(argument)
    return (time.perf_counter() - began) / len(arguments), result


def check(found: Tree, wanted: Tree) -> None:
    """Compares all of a small tensor, and the two ends of a large one."""
    assert found.keys() == wanted.keys(), "wrong keys"
    for key, tensor in wanted.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        rows = slice(None) if tensor.nbytes <= 128 * KIB else [0, -1]
        assert torch.equal(found[key][rows], tensor[rows]), f"wrong values in {key}"


def reading(read: Callable[[str], Tree], places: Sequence[str], wanted: Tree) -> float:
    seconds, found = timed(read, places)
    check(found, wanted)
    return seconds


def small_tree(key: str = "x") -> Tree:
    return {key: torch.rand(128 * KIB // 4)}


def distilgpt2() -> Tree:
    """That model's shapes as bf16, with its tied weight once. Its values make no difference."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layer = {
        "ln_1": (768,),
        "attn.c_attn": (768, 2304),
        "attn.c_proj": (768, 768),
        "ln_2": (768,),
        "mlp.c_fc": (768, 3072),
        "mlp.c_proj": (3072, 768),
    }
    modules = {f"h.{n}.{name}": shape for n in range(6) for name, shape in layer.items()}
    for name, shape in {**modules, "ln_f": (768,)}.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[-1:]
    return {
        f"transformer.{key}": torch.full(shape, number, dtype=torch.bfloat16)
        for number, (key, shape) in enumerate(shapes.items())
    }


@dataclass(frozen=True)
class Store:
    """Trees by name, in the daemon or in files, so that both sides run the same turns."""

    place: Callable[[str], str]  # from a name, what the other three take
    write: Callable[[str, Tree], object]
    read: Callable[[str], Tree]
    delete: Callable[[str], object]

    def repeated_get(self, name: str, tree: Tree, calls: int) -> float:
        place = self.place(name)
        self.read(place)
        return reading(self.read, [place] * calls, tree)

    def first_gets(self, *, new_keys: bool) -> float:
        places = [self.place(f"first-{number}") for number in range(CALLS)]
        for place in places:
            tree = small_tree(f"x{next(_serials)}" if new_keys else "x")
            self.write(place, tree)
        return reading(self.read, places, tree)

    def puts(self) -> float:
        place = self.place("replaced")
        tree = small_tree()
        seconds, _ = timed(partial(self.write, place), [tree] * CALLS)
        check(self.read(place), tree)
        return seconds

    def put_many(self, write_all: Callable[[dict[str, Tree]], object], trees: list[Tree]) -> float:
        entries = {self.place(f"many-{number}"): tree for number, tree in enumerate(trees)}
        seconds, _ = timed(write_all, [entries])
        for place, tree in entries.items():
            check(self.read(place), tree)
            self.delete(place)
        return seconds

    def write_each(self, entries: dict[str, Tree]) -> None:
        for place, tree in entries.items():
            self.write(place, tree)

    def get_after_a_pause(self, tree: Tree) -> float:
        """As in `benchmarks.peers`: the CPU's caches are cold, and the daemon is asleep."""
        place = self.place("model")
        self.write(place, tree)
        time.sleep(0.05)
        seconds = reading(self.read, [place], tree)
        self.delete(place)
        return seconds


class Contest:
    """The rows, each of which is a title, a pair and a target."""

    def __init__(self, client: shmtensor.Client, crowded: shmtensor.Client, folder: str) -> None:
        self.client = client
        self.crowded = crowded
        self.ours = Store(str, client.put, client.get, client.delete)
        self.files = Store(
            partial(os.path.join, folder),
            lambda path, tree: save_file(tree, path),
            load_file,
            os.unlink,
        )
        self.small = small_tree()
        self.many = [small_tree() for _ in range(MANY)]
        self.model = distilgpt2()
        self.large = {
            "fp32": state_dict(300, GIB),
            "bf16": state_dict(300, GIB, "bfloat16"),
        }
        for name, tree in {"small": self.small, **self.large}.items():
            for store in (self.ours, self.files):
                store.write(store.place(name), tree)
        crowded.put("small", self.small)

    def small_rows(self) -> Iterator[tuple[str, Pair, str]]:
        ours = self.ours
        files = self.files
        pair: Pair = {
            "load_file": partial(files.repeated_get, "small", self.small, CALLS),
            "repeated get": partial(ours.repeated_get, "small", self.small, CALLS),
        }
        yield "128 KiB", pair, ">= 2"
        for what, new_keys in (("128 KiB", False), ("128 KiB, new keys", True)):
            pair = {
                "load_file": partial(files.first_gets, new_keys=new_keys),
                "first get": partial(ours.first_gets, new_keys=new_keys),
            }
            yield what, pair, ">= 0.5"
        yield "128 KiB", {"save_file": files.puts, "put": ours.puts}, ">= 0.33"
        pair = {
            "save_file": partial(files.put_many, files.write_each, self.many),
            "put_many": partial(ours.put_many, self.client.put_many, self.many),
        }
        yield f"{MANY} of 128 KiB", pair, ">= 1.5"

    def large_rows(self) -> Iterator[tuple[str, Pair, str]]:
        for name, tree in self.large.items():
            what = f"1 GiB in 300 tensors, {name}"
            theirs = partial(self.files.repeated_get, name, tree, 1)
            again = partial(self.ours.repeated_get, name, tree, 1)
            yield what, {"load_file": theirs, "repeated get": again}, ">= 8"
            yield what, {"load_file": theirs, "first get": partial(self.get_a_clone, name)}, ">= 8"
        pair: Pair = {
            "load_file": partial(self.files.get_after_a_pause, self.model),
            "first get": partial(self.ours.get_after_a_pause, self.model),
        }
        yield "distilgpt2, after a pause", pair, ">= 3"

    def get_a_clone(self, name: str) -> float:
        seconds = first_get(self.client, name)
        check(self.client.get("clone"), self.large[name])
        return seconds

    def crowded_row(self) -> tuple[str, Pair, str]:
        pair: Pair = {
            name: partial(reading, partial(get_by_request, client), ["small"] * CALLS, self.small)
            for name, client in (("crowded", self.crowded), ("quiet", self.client))
        }
        return f"a request, {CROWD_ENTRIES:,} entries, {CROWD_CLIENTS} clients", pair, "<= 2"


def crowd(address: Path, pipe: Connection) -> None:
    """Connections that each hold a lease, and then sit idle."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    clients = [shmtensor.connect(address, label=f"client {n}") for n in range(CROWD_CLIENTS)]
    clients[0].put_many({f"entry {n}": torch.ones(256) for n in range(CROWD_ENTRIES)})
    held = [client.get("entry 0") for client in clients]
    pipe.send(len(held))
    pipe.recv()


def run_on(cores: set[int], clients: Sequence[shmtensor.Client]) -> None:
    """Move every thread of this process, and of each daemon's serving process and supervisor."""
    serving = [psutil.Process(client.stats().pid) for client in clients]
    supervisors = [process.parents()[0] for process in serving]
    for process in [psutil.Process(), *serving, *supervisors]:
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):  # it has ended since
                os.sched_setaffinity(thread.id, cores)


def main() -> None:
    torch.set_num_threads(1)  # or its idle threads would spin on the one core
    context = multiprocessing.get_context("spawn")
    cores = os.sched_getaffinity(0)
    with (
        private_daemon() as client,
        private_daemon() as crowded,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        pipe, end = context.Pipe()
        helper = context.Process(target=crowd, args=[crowded.address, end], daemon=True)
        helper.start()
        end.close()
        contest = Contest(client, crowded, folder)
        pipe.recv()
        gc.freeze()  # or a full collection would now and then fall in somebody's turn
        for pinned in (True, False):
            print("On one core:" if pinned else f"On any of {len(cores)} cores:")
            run_on({min(cores)} if pinned else cores, [client, crowded])
            # Repeated gets come before the rows with many names, which fill what a client keeps.
            for what, pair, target in [
                *contest.large_rows(),
                *contest.small_rows(),
                contest.crowded_row(),
            ]:
                times = take_turns(pair, ROUNDS, alternate=True)
                report_pair(what, times, target if pinned else "")
        helper.terminate()


if __name__ == "__main__":
    main()
