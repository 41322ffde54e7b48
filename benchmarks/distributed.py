"""`distributed.broadcast` beside a bare `dist.broadcast`: two ranks and daemons, on loopback."""

import argparse
import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from benchmarks.measure import (
    delete_and_settle,
    private_daemon,
    race,
    ratios,
    report,
    report_times,
    state_dict,
)
from shmtensor._units import MIB
from shmtensor.distributed import broadcast

RANKS = 2


def measure(rank: int, folder: str, mib: int, rounds: int) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    with private_daemon() as client:
        nbytes = client.put("weights", state_dict(300, mib * MIB)).nbytes
        buffer = torch.ones(nbytes, dtype=torch.uint8)

        def bare(into_new_memory: bool = False) -> None:
            dist.broadcast(torch.empty_like(buffer) if rank and into_new_memory else buffer, 0)
            dist.barrier()  # the sender returns before the receiver has it all

        def pages_alone() -> None:
            """What the bare broadcast is spared: its buffer has its pages already."""
            if rank:
                with client.create("weights", nbytes, torch.uint8):
                    pass
            dist.barrier()

        def between() -> None:
            if rank:
                delete_and_settle(client)
            dist.barrier()

        between()
        contestants: dict[str, Callable[[], object]] = {
            "bare": bare,
            "ours": lambda: broadcast("weights", client=client),
            "its new pages alone": pages_alone,
            "bare, into a new tensor": lambda: bare(into_new_memory=True),
        }
        # Each runs twice in a row, and the second is timed. A VM may hand freed memory back to its
        # host within seconds, which would slow whoever comes after a job that allocates nothing.
        turns = {f"{name}{turn}": work for name, work in contestants.items() for turn in "12"}
        timed = race(turns, rounds, between)
        times = {name: timed[f"{name}2"] for name in contestants}
    dist.destroy_process_group()
    if rank == 0:
        for rival, target in (("bare", ">= 0.9"), ("bare, into a new tensor", "")):
            what = f"broadcast of {mib} MiB, {rival} / ours"
            report(what, ratios(times[rival], times["ours"]), target)
        report_times(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(measure, (folder, arguments.mib, arguments.rounds), RANKS)


if __name__ == "__main__":
    main()
