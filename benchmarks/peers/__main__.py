"""Fetch the model, start the run in a namespace, and leave nothing of it behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.peers import arguments, isolation, processes

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PREPARE = (
    "import pathlib, sys; from benchmarks.peers import model; "
    "model.prepare(pathlib.Path(sys.argv[1], 'model'))"
)


def main() -> int:
    options = arguments.parse(sys.argv[1:])
    try:
        namespace = isolation.entering()
    except processes.Failure as failure:
        namespace = []
        print(f"Cannot enter a network namespace, which Ray needs: {failure}", file=sys.stderr)
    (options.output / "logs").mkdir(parents=True, exist_ok=True)
    for earlier in options.output.glob("logs/*.log"):
        earlier.unlink()

    for number in _SIGNALS:
        signal.signal(number, _leave)
    scratch = tempfile.mkdtemp(prefix="peers-")
    try:
        words = sys.argv[1:]
        if "model" in options.rows and _run([sys.executable, "-c", _PREPARE, scratch], scratch):
            print("Cannot load the model, so its rows are left out.", file=sys.stderr)
            if not (others := [group for group in options.rows if group != "model"]):
                return 1
            words += ["--rows", *others]
        command = [*namespace, sys.executable, "-m", "benchmarks.peers.run", scratch, *words]
        return _run(command, scratch)
    finally:
        _ignore_signals()
        processes.end(psutil.Process().children())
        shutil.rmtree(scratch)


def _run(command: list[str], scratch: str) -> int:
    # The caller's settings could point a contestant at a server that is not ours.
    foreign = ("RAY_", "VINEYARD_", "SHMTENSOR_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]  # for Ray's actors
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TMPDIR": scratch}
    # In a session of its own, Ctrl-C reaches only us, and we still find all of its processes.
    return subprocess.Popen(command, env=environment, start_new_session=True).wait()


def _leave(number: int, _: object) -> None:
    _ignore_signals()
    sys.exit(128 + number)


def _ignore_signals() -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


if __name__ == "__main__":
    sys.exit(main())
