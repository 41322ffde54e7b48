"""A namespace with no network but loopback, since Ray contacts outside addresses by default.

It has its own PIDs and /dev/shm too, so whatever a peer leaves in those ends with it.
"""

import os
import socket
import subprocess

from benchmarks.peers.processes import Failure

# The shell stays, as the PID 1 that reaps orphans.
_SETUP = 'ip link set lo up && mount -t tmpfs -o size=100% tmpfs /dev/shm && "$@"; exit $?'


def entering() -> list[str]:
    """What to put before a command to run it in a new namespace. Raises if that does not work."""
    user = ["--user", "--map-root-user"] if os.geteuid() else []
    kinds = ["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    prefix = ["unshare", *user, *kinds, "sh", "-c", _SETUP, "sh"]
    try:
        trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    except OSError as error:
        raise Failure(str(error)) from error
    if trial.returncode:
        raise Failure(trial.stderr.strip())
    return prefix


def require_loopback_only() -> None:
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise Failure(f"refused: not in a loopback-only network namespace ({others[0]} is here)")
