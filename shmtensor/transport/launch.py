"""Start a daemon on demand."""

import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path

from shmtensor.errors import DaemonUnavailableError
from shmtensor.transport import address

IDLE_SECONDS = 10
_START_SECONDS = 60


def start_daemon(path: Path) -> None:
    """Start one, unless another process is doing so or has just done so."""
    folder = address.open_folder(path, create=True)
    with open(address.inside(folder, "daemon.log"), "ab") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
                probe.setblocking(False)
                if probe.connect_ex(address.inside(folder, address.SIDE_SOCKET)) != 0:
                    _run(path)
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)  # closing would leave it to a child forked meanwhile


def _run(path: Path) -> None:
    command = [sys.executable, "-P", "-m", "shmtensord", "--address", os.fspath(path), "--detach"]
    try:
        result = subprocess.run(
            [*command, "--exit-when-idle", str(IDLE_SECONDS)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_START_SECONDS,
            start_new_session=True,  # the terminal's Ctrl-C is not meant for the daemon
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DaemonUnavailableError(f"cannot start a daemon in {path}: {error}") from None
    # A daemon on its way out may still have the folder: the caller tries again.
    if result.returncode and "already serves" not in result.stderr:
        raise DaemonUnavailableError(f"cannot start a daemon in {path}: {result.stderr.strip()}")
