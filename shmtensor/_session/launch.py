"""Starts a daemon for `connect`. A lock on the daemon's log lets one process do so at a time."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from shmtensor._wire import address
from shmtensor._wire.limits import new_id
from shmtensor.errors import DaemonUnavailableError

IDLE_SECONDS = 10  # after which such a daemon exits, if it has no entry and no client
_OF_A_SERVICE = ("NOTIFY_SOCKET", "FDSTORE", "LISTEN_", "WATCHDOG_")


def child_environment() -> dict[str, str]:
    """Our environment, without the variables that systemd set for this process alone."""
    return {key: value for key, value in os.environ.items() if not key.startswith(_OF_A_SERVICE)}


def start_daemon(path: Path, timeout: float) -> None:
    """Start one, unless another process is doing so or has just done so."""
    folder = address.open_folder(path, create=True)
    privately = partial(os.open, mode=0o600)
    with open(address.inside(folder, "daemon.log"), "ab", opener=privately) as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        try:
            if not address.is_served(path):
                _run(path, timeout)
        finally:
            # Closing the file would not unlock it if a child, forked meanwhile, has it open too.
            fcntl.flock(log, fcntl.LOCK_UN)


def _run(path: Path, timeout: float) -> None:
    """The command returns once its sockets listen, and leaves the daemon in the background."""
    command = [_python(), "-P", "-m", "shmtensord", "--address", os.fspath(path), "--detach"]
    # The daemon that had the folder may still be on its way out. Then ours exits quietly, and the
    # caller tries again.
    command += ["--unless-running", "--exit-when-idle", str(IDLE_SECONDS)]
    deadline = time.monotonic() + timeout
    scope = _in_own_scope()
    if scope:
        # The manager may refuse, or hang. If it is the daemon that fails, it will do so again.
        with contextlib.suppress(DaemonUnavailableError):
            _execute([*scope, *command], path, timeout / 2)
            return
    _execute(command, path, deadline - time.monotonic())


def _in_own_scope() -> list[str]:
    """A prefix that takes a command out of our cgroup, if systemd's user manager is at hand.

    A daemon in our cgroup would be killed with the service, job or session that we are part of.
    """
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    program = shutil.which("systemd-run") or shutil.which("systemd-run", path=os.defpath)
    if not (runtime and program and os.access(f"{runtime}/systemd/private", os.W_OK)):
        return []
    unit = f"--unit=shmtensord-{new_id()}"
    return [program, "--user", "--scope", "--quiet", "--collect", unit, "--"]


def _execute(command: list[str], path: Path, timeout: float) -> None:
    try:
        subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=child_environment(),
            timeout=timeout,
            check=True,
            start_new_session=True,  # the terminal's Ctrl-C is not meant for the daemon
        )
        return
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip()
    except subprocess.TimeoutExpired:
        cause = "it took longer than connect's timeout"
    except OSError as error:
        cause = str(error)
    raise DaemonUnavailableError(
        f"cannot start a daemon in {path}: {cause}; start one with 'shmtensord --address {path}'"
    )


def _python() -> str:
    """In a server that embeds Python, such as uWSGI, `sys.executable` may be the server itself."""
    if Path(sys.executable or "").name.startswith("python"):
        return sys.executable
    return f"{sys.exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
