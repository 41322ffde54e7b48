"""From kill -9 of the serving process to its successor's first answer."""

import os
import signal

import numpy as np

from benchmarks.measure import medians, private_daemon, report

ENTRIES = 1000


def main() -> None:
    for strategy in ("file_descriptor", "file_system"):
        with private_daemon("--strategy", strategy) as client:
            for number in range(ENTRIES):
                client.put(f"entry{number}", {f"w{n}": np.ones(256) for n in range(20)})

            def crash() -> None:
                os.kill(pid := client.stats().pid, signal.SIGKILL)
                while (stats := client.stats()).pid == pid:
                    pass
                assert stats.num_entries == ENTRIES

            seconds = medians({"crash": crash}, rounds=9)["crash"]
            report(f"seconds to recover {ENTRIES:,} entries, {strategy}", seconds, "<= 1")
            for number in range(ENTRIES):
                client.delete(f"entry{number}")


if __name__ == "__main__":
    main()
