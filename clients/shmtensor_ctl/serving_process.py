"""Finds the process that serves an address, without speaking its protocol, so as to signal it.

Every release answers a greeting, if only to refuse it, and the kernel tells us which process sent
that answer. Every release also survives SIGKILL to that process with all of its entries in host
memory, provided that something holds its fd store and starts the next one.
"""

import contextlib
import os
import re
import socket
import struct
import subprocess
from pathlib import Path

import psutil

from shmtensor._wire import address, codec, greeting
from shmtensor.errors import AccessDeniedError, DaemonUnavailableError, ShmTensorError

_CREDENTIALS = struct.Struct("iII")  # a pid, a uid and a gid
_RESTARTS_AFTER_A_KILL = ("always", "on-failure", "on-abnormal", "on-abort")  # systemd's Restart=


def find(path: Path, timeout: float) -> psutil.Process:
    """The serving process, if we may signal it. psutil will not signal a later owner of its pid."""
    pid, uid = _who_answers(path, timeout)
    if os.geteuid() not in (0, uid):
        raise AccessDeniedError(
            f"the daemon speaks another protocol, so it takes a signal, which only root or its own "
            f"user (uid {uid}) may send; run this command as one of them"
        )
    if not pid:
        raise ShmTensorError(
            "the daemon speaks another protocol, so it takes a signal, but it is in a PID "
            "namespace that cannot be seen from here; run this command in the daemon's container"
        )
    # It may have died since it answered. So check that whatever has its pid now is the daemon.
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if _has_lock_open(process, path):
            return process
    raise ShmTensorError(
        f"cannot confirm in /proc that pid {pid} is the daemon at {path}, so it is left alone; "
        f"try again, as its own user (uid {uid}) and in its container"
    )


def require_restarter(process: psutil.Process, path: Path, timeout: float) -> None:
    """Raise unless killing this serving process would bring a new one, with the same entries."""
    parent = process.parent()
    if parent and _has_lock_open(parent, path):
        obstacle = _obstacle_under_supervisor(parent, path)
    elif parent and parent.name() == "systemd":
        obstacle = _obstacle_under_systemd(process, parent, timeout)
    else:
        obstacle = (
            "it has no supervisor and is not a systemd service; restart it through whatever "
            "holds its fd store"
        )
    if obstacle:
        raise ShmTensorError(
            f"the daemon speaks another protocol, and is left alone, since {obstacle}"
        )


def _who_answers(path: Path, timeout: float) -> tuple[int, int]:
    """A pid, which is 0 for a process outside our PID namespace, and a uid.

    `SO_PEERCRED` would not do. It names whoever made the listening socket, which is the manager.
    """
    hello = greeting.Hello(greeting.PROTOCOL, greeting.OPERATOR_LABEL)
    try:
        with (
            address.open_folder(path, as_guest=True) as folder,
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side,
        ):
            side.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            side.settimeout(timeout)
            side.connect(address.inside(folder, address.SIDE_SOCKET))
            side.send(codec.encode(hello), socket.MSG_NOSIGNAL)
            answer, attached, _, _ = side.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    except OSError as error:
        raise DaemonUnavailableError(f"the daemon at {path} did not answer: {error}") from None
    if not (answer and attached):
        raise DaemonUnavailableError(f"the daemon at {path} hung up; try again")
    pid, uid, _ = _CREDENTIALS.unpack(attached[0][2])
    return pid, uid


def _has_lock_open(process: psutil.Process, path: Path) -> bool:
    """Only a folder's serving process and its supervisor keep the folder's lock file open."""
    try:
        lock = (path / address.LOCK).stat()
        fds = list(Path(f"/proc/{process.pid}/fd").iterdir())
    except OSError:
        return False
    for fd in fds:
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            if os.path.samestat(fd.stat(), lock):
                return True
    return False


def _obstacle_under_supervisor(supervisor: psutil.Process, path: Path) -> str | None:
    if supervisor.status() == psutil.STATUS_STOPPED:
        return f"its supervisor is suspended; run 'kill -CONT {supervisor.pid}', and try again"
    if not (path / address.REQUEST_SOCKET).exists():
        return (
            f"its {address.REQUEST_SOCKET} has been removed, so its supervisor would not restart "
            "it; stop it with 'shmtensor-ctl shutdown'"
        )
    return None


def _obstacle_under_systemd(
    process: psutil.Process, systemd: psutil.Process, timeout: float
) -> str | None:
    """Ask systemd what it would do, since the unit may not be the one that we ship."""
    cgroups = Path(f"/proc/{process.pid}/cgroup").read_text()
    found = re.search(r"(?m)^\d+:(?:name=systemd)?:.*/([^/\n]+\.service)$", cgroups)
    unit = found[1] if found else "shmtensord.service"
    systemctl = ["systemctl"] if systemd.pid == 1 else ["systemctl", "--user"]
    try:
        shown = subprocess.run(
            [*systemctl, "show", "--", unit], capture_output=True, text=True, timeout=timeout
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        shown = ""
    properties = dict(line.partition("=")[::2] for line in shown.splitlines())
    not_restarted_after = properties.get("RestartPreventExitStatus", "")
    not_restarted_after += properties.get("SuccessExitStatus", "")
    if (
        properties.get("MainPID") == str(process.pid)
        and properties.get("Restart") in _RESTARTS_AFTER_A_KILL
        and "KILL" not in not_restarted_after
    ):
        return None
    return (
        "systemd does not confirm that it would restart it after a signal; "
        f"run '{' '.join(systemctl)} restart {unit}', which keeps its entries"
    )
