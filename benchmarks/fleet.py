"""The memory of unedited gunicorn servers: plain, with --preload, below `run`, and with both.

    python -m benchmarks.fleet [--servers 2] [--workers 2] [--layers 128]

Each server is the example torch_load_server.py, and all of them load one file. Memory is anonymous
and shared pages, each counted once, with the daemon's. It is taken after each server has started.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.measure import private_daemon, report, sizes_in
from shmtensor._units import MIB

EXAMPLE = Path(__file__).parent.parent / "clients/examples/torch_load_server.py"
# Whether each way has `run`, and gunicorn's flags.
WAYS = {
    "plain": (False, []),
    "--preload": (False, ["--preload"]),
    "run": (True, []),
    "run, --preload": (True, ["--preload"]),
}


def memory_below_us() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        sizes = sizes_in(f"/proc/{process.pid}/smaps_rollup")
        total += sizes["Pss_Anon"] + sizes["Pss_Shmem"]
    return total


@contextlib.contextmanager
def server(prefix: list[str], flags: list[str], workers: int) -> Iterator[set[str]]:
    """Start one, and yield the scores that its workers give, once every one has answered."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            *(*prefix, sys.executable, "-m", "gunicorn", *flags, f"--workers={workers}"),
            *(f"--bind=fd://{listener.fileno()}", "--timeout=300", "--log-level=warning"),
            *(f"--pythonpath={EXAMPLE.parent}", f"{EXAMPLE.stem}:make_app()"),
        ]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/?text=Hello"
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    answers: dict[int, str] = {}

    def ask(_: int) -> None:
        with opener.open(url) as response:
            answer = json.load(response)
        answers[answer["worker"]] = str(answer["scores"])

    with process:
        try:
            with ThreadPoolExecutor(workers) as pool:
                while len(answers) < workers:
                    list(pool.map(ask, range(workers)))
            yield set(answers.values())
        finally:
            process.terminate()


def measure(way: str, servers: int, workers: int, scores: set[str]) -> list[int]:
    """The memory with one server, with two, and so on."""
    is_shared, flags = WAYS[way]
    totals = []
    with contextlib.ExitStack() as stack:
        prefix = []
        if is_shared:
            address = stack.enter_context(private_daemon()).address
            prefix = [sys.executable, "-m", "shmtensor_ctl", f"--address={address}"]
            prefix += ["run", "--require", "--"]
        for _ in range(servers):
            scores |= stack.enter_context(server(prefix, flags, workers))
            totals.append(memory_below_us())
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2, help="of each server")
    parser.add_argument("--layers", type=int, default=128, help="of 4 MiB each")
    arguments = parser.parse_args()
    scores: set[str] = set()
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        save = [sys.executable, str(EXAMPLE), file.name, f"--layers={arguments.layers}"]
        subprocess.run(save, check=True)
        os.environ["MODEL"] = file.name
        size = os.path.getsize(file.name) // MIB
        print(f"A model of {size} MiB, and {arguments.workers} workers in each server")
        totals = {way: measure(way, arguments.servers, arguments.workers, scores) for way in WAYS}
    if len(scores) > 1:
        sys.exit("The workers' outputs differ.")
    for count in range(arguments.servers):
        for way, memory in totals.items():
            report(f"MiB of {count + 1} server(s), {way}", [memory[count] / MIB])


if __name__ == "__main__":
    main()
