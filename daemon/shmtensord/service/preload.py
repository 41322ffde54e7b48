"""Load the configured checkpoints, in a child that is an ordinary client.

Reading a checkpoint takes NumPy or torch, and may take minutes: neither belongs in the daemon.
"""

import os
import pickle
import subprocess
import sys

import shmtensor
from shmtensor._os import libc
from shmtensor._session import launch
from shmtensord.service.config import Config

_TIMEOUT = 60


def start(config: Config) -> subprocess.Popen[bytes] | None:
    """Start the child, or return None if there is nothing to load.

    The child exits with status 0 once every name is there.
    """
    if not config.preload:
        return None
    # The child gets its job in a file, since writing to a full pipe would block the daemon.
    with open(libc.memfd_create("preload"), "w+b") as job:
        pickle.dump((os.getpid(), config), job)
        job.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "shmtensord.service.preload"],
            stdin=job,
            env=launch.child_environment(),
            process_group=0,  # the terminal's Ctrl-C is for the daemon, which then ends this child
        )


def _main() -> int:
    """The child: load each checkpoint in turn, and go on to the next if one fails."""
    libc.die_with_parent()  # the next serving process starts a child of its own
    parent, config = pickle.load(sys.stdin.buffer)
    if os.getppid() != parent:  # it died before `die_with_parent` took effect
        return 1
    from shmtensord.service import preload_tables

    status = 0
    with shmtensor.connect(config.address, timeout=_TIMEOUT, label="preload") as client:
        for preload in config.preload:
            try:
                preload_tables.load(client, preload)
            except (shmtensor.ShmTensorError, OSError) as error:
                preload_tables.say(f"cannot preload {preload.name!r}: {error}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main())
