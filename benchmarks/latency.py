"""A small `get` beside a bare ZeroMQ round trip, on an empty daemon and on a crowded one."""

import gc
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import zmq

import shmtensor
from benchmarks.measure import in_ms, medians, private_daemon, report, state_dict
from shmtensor._units import MIB

CALLS = 200  # back to back, in each turn
ENTRIES = 5000
CLIENTS = 500


def echo(endpoint: str) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(endpoint)
    while True:
        router.send_multipart(router.recv_multipart())


def crowd(address: Path, pipe: Connection) -> None:
    """Connections that each hold a lease, and then sit idle."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    clients = [shmtensor.connect(address, label=f"client {n}") for n in range(CLIENTS)]
    for number in range(ENTRIES - 1):
        clients[0].put(f"entry {number}", torch.ones(256))
    held = [client.get("small") for client in clients]
    pipe.send(len(held))
    pipe.recv()


def repeated(call: Callable[[], object]) -> Callable[[], None]:
    def turn() -> None:
        for _ in range(CALLS):
            call()

    return turn


def pause() -> None:
    """Let the CPU's caches go cold, and the other processes fall asleep."""
    gc.collect()
    time.sleep(0.1)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with (
        private_daemon() as empty,
        private_daemon() as crowded,
        tempfile.TemporaryDirectory() as folder,
        zmq.Context().socket(zmq.DEALER) as dealer,
    ):
        for client in (empty, crowded):
            client.put("small", torch.ones(256))
        pipe, end = context.Pipe()
        helpers = [
            context.Process(target=echo, args=[f"ipc://{folder}/echo"], daemon=True),
            context.Process(target=crowd, args=[crowded.address, end], daemon=True),
        ]
        for helper in helpers:
            helper.start()
        pipe.recv()
        dealer.connect(f"ipc://{folder}/echo")

        def round_trip() -> None:
            dealer.send(b"ping")
            dealer.recv()

        contestants = {
            "ZeroMQ": repeated(round_trip),
            "get": repeated(lambda: empty.get("small")),
            "crowded": repeated(lambda: crowded.get("small")),
        }
        seconds = medians(contestants, rounds=31)
        empty.put("model", state_dict(77, 156 * MIB, torch.bfloat16))
        once = {"ZeroMQ": round_trip, "get": lambda: empty.get("model")}
        cold = medians(once, rounds=31, between=pause)
        for helper in helpers:
            helper.terminate()
    detail = ", ".join(f"{name} {each / CALLS * 1e6:.0f} us" for name, each in seconds.items())
    what = "get and release of 1 KiB / a bare ZeroMQ round trip"
    report(what, seconds["get"] / seconds["ZeroMQ"], "<= 4", detail)
    what = f"the same get with {ENTRIES:,} entries and {CLIENTS} clients / without"
    report(what, seconds["crowded"] / seconds["get"], "<= 2")
    what = "after a pause, get of 77 tensors / a bare round trip"
    report(what, cold["get"] / cold["ZeroMQ"], "", in_ms(cold))


if __name__ == "__main__":
    main()
