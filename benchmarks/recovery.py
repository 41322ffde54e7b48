"""From kill -9 of the serving process to its successor's first answer."""

import os
import signal
import time

import numpy as np

import shmtensor
from benchmarks.measure import private_daemon, report

ENTRIES = 1000


def seconds_to_recover(client: shmtensor.Client) -> float:
    before = client.stats()
    began = time.perf_counter()
    os.kill(before.pid, signal.SIGKILL)
    after = before
    while after.pid == before.pid:
        after = client.stats()
    assert after.num_entries == before.num_entries
    return time.perf_counter() - began


def main() -> None:
    for strategy in ("file_descriptor", "file_system"):
        with private_daemon("--strategy", strategy) as client:
            for number in range(ENTRIES):
                client.put(f"entry{number}", {f"w{n}": np.ones(256) for n in range(20)})
            seconds = [seconds_to_recover(client) for _ in range(9)]
            report(f"seconds to recover {ENTRIES:,} entries, {strategy}", seconds, "<= 1")
            for number in range(ENTRIES):
                client.delete(f"entry{number}")


if __name__ == "__main__":
    main()
