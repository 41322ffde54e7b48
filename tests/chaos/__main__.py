"""A chaos run: real processes use one daemon, and are killed, stopped and forked in mid-call.

The seed fixes the faults and each order's contents. The scheduler still decides who runs when, so
a failure may take a few runs to come back.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.chaos.run import Run


def _exit_unless_forked(runner):
    """A handler that lets the run end its processes. An actor that inherits it dies as usual."""

    def handle(number, _):
        if os.getpid() == runner:
            sys.exit(128 + number)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    return handle


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--operations", type=int, default=10_000, help="that must succeed")
    parser.add_argument("--kills", type=int, default=500, help="stops and forks come on top")
    flags = parser.parse_args()
    if flags.operations < 1 or flags.kills < 0:
        parser.error("--operations must be positive, and --kills not negative")
    signal.signal(signal.SIGTERM, _exit_unless_forked(os.getpid()))
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    began = time.monotonic()
    run = Run(folder, flags.seed)
    try:
        run.play(flags.operations, flags.kills)
    except Exception:
        traceback.print_exc()
        sys.exit(f"FAILED with --seed {flags.seed}; see history.log and the rest of {folder}")
    finally:
        print(run.summary())
    shutil.rmtree(folder)
    print(f"passed with --seed {flags.seed}, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
