"""Checks of the daemon and the machine. A failure stops shmtensor working; a warning limits it."""

import os
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from shmtensor import ShmTensorError, Stats
from shmtensor._os import headroom, libc
from shmtensor._os.handles import Handle
from shmtensor._segments.host import HostWriter
from shmtensor._segments.mapping import HUGE_PAGE
from shmtensor._units import GIB, MIB, format_size
from shmtensor._wire import address
from shmtensor._wire.greeting import OtherProtocolError
from shmtensor_ctl import logind
from shmtensor_ctl.arguments import Daemon

_CLIENT_FDS = 1024
_DAEMON_FDS = 8192
_LITTLE_MEMORY = 512 * MIB
_CUDA_PATIENCE = 120
_CUDA_PROBE = """
import sys
from shmtensor import DeviceError
from shmtensor._segments.cuda import visible
try:
    names = visible()
    from shmtensor._segments.cuda_driver import can_export
    for index, name in enumerate(names):
        if not can_export(index):
            sys.exit(f"{name} cannot export memory as fds; publish with strategy='cuda_ipc'")
    print(", ".join(names))
except DeviceError as error:
    sys.exit(str(error).rpartition("; check")[0] or str(error))
"""


@dataclass(frozen=True)
class Finding:
    """The result of one check: what was seen, and unless that is fine, what to do about it."""

    status: Literal["ok", "skipped", "warning", "failure"]
    detail: str
    fix: str | None = None


def examine(daemon: Daemon, shm_dir: Path) -> Iterator[tuple[str, Finding]]:
    """Run every check, and yield its name and its finding."""
    found, stats = socket(daemon)
    yield "socket", found
    yield "lifetime", lifetime(daemon.path, stats)
    yield "permissions", permissions(daemon.path)
    yield str(shm_dir), tmpfs(shm_dir)
    yield "disk", disk(stats)
    yield "fd limits", fd_limits(stats)
    yield "cgroup headroom", memory()
    yield "huge pages", huge_pages()
    yield "RemoveIPC", remove_ipc(os.geteuid())
    yield "CUDA", cuda()


def socket(daemon: Daemon) -> tuple[Finding, Stats | None]:
    """Check that the daemon answers. If it does, its totals come too, for the later checks."""
    path = daemon.path
    try:
        stats = daemon.client(patience=0).stats()
    except OtherProtocolError as error:
        # The error ends with its cure, which depends on whether the daemon or we are the older.
        detail, _, fix = str(error).rpartition("; ")
        return Finding("failure", detail, fix), None
    except ShmTensorError as error:
        if address.is_served(path):
            fix = "read the daemon's log; resume it if it is suspended, or else start it again"
            return Finding("failure", str(error), fix), None
        fix = f"start one with 'shmtensord --address {path}'"
        if not address.given(daemon.address):
            fix += ", or leave that to shmtensor.connect()"
        return Finding("warning", f"no daemon can be reached at {path}", fix), None
    detail = f"the daemon at {path} answers, with pid {stats.pid} and version {stats.version}"
    return Finding("ok", detail), stats


def lifetime(path: Path, stats: Stats | None) -> Finding:
    """Check whether the daemon ends with whatever started it.

    Going into the background takes a process out of its terminal, but not out of its cgroup.
    """
    fix = (
        "run it on its own before any client starts: with shmtensor's systemd units, with "
        f"'systemd-run --user shmtensord --address {path}', or in a sidecar container"
    )
    if not stats and address.is_served(path):
        detail = "the daemon has not told us its pid"
        return Finding("skipped", detail, "mend what the socket check found, and run doctor again")
    if not stats:
        detail = "no daemon answers, and one that connect() starts may die with its starter"
        return Finding("skipped", detail, fix)
    command = _proc_file(stats.pid, "cmdline")
    if not command:
        fix = "run doctor in the daemon's container, as its user"
        return Finding("skipped", "the daemon's process cannot be seen from here", fix)
    # systemd uses the unified hierarchy, which has no name, or on older machines one of its own.
    paths = re.findall(r"(?m)^\d+:(?:name=systemd)?:(.*)", _proc_file(stats.pid, "cgroup"))
    cgroup = max(paths, key=len, default="/")
    has_own_unit = re.search(r"/shmtensord(\.service|-[0-9a-f]+\.scope)$", cgroup)
    if "--detach" not in command.split("\0") or has_own_unit:
        return Finding("ok", f"the daemon was started on its own, in the cgroup {cgroup}")
    detail = (
        f"connect() or --detach started the daemon in its starter's cgroup, {cgroup}, so it dies "
        "with that service, job, session or container, and only entries in files outlive it"
    )
    return Finding("warning", detail, f"stop it with 'shmtensor-ctl shutdown', and {fix}")


def permissions(path: Path) -> Finding:
    """Check that the runtime folder is safe or can be made, and that we may use its sockets."""
    try:
        address.open_folder(path, as_guest=True)
    except FileNotFoundError:
        parent = next(folder for folder in path.parents if os.path.exists(folder))
        if os.access(parent, os.W_OK | os.X_OK):
            return Finding("ok", f"{path} does not exist yet, and you can make it")
        detail = f"{path} does not exist, and you cannot write to {parent}"
        return Finding("failure", detail, "start the daemon that makes it, or change --address")
    except ShmTensorError as error:
        detail, _, fix = str(error).partition("; ")
        return Finding("failure", detail, fix or "change --address, or the folder's owner or mode")
    for file in (path / address.SIDE_SOCKET, path / address.REQUEST_SOCKET):
        if os.path.exists(file) and not os.access(file, os.W_OK):
            fix = "join the socket's group and log in again, or start the daemon with --users"
            return Finding("failure", f"you may not connect to {file}", fix)
    return Finding("ok", f"you may use {path}, and only its owner can write to it")


def tmpfs(folder: Path) -> Finding:
    """Check the folder in which the file_system strategy keeps its segments.

    A problem here is only a warning, because the default strategy does not use the folder.
    """
    elsewhere = "give the daemon a tmpfs with --shm-dir; only the file_system strategy needs one"
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        return Finding("warning", "it is not a folder that you can write to", elsewhere)
    kind = _file_system_of(folder)
    if kind != "tmpfs":
        return Finding("warning", f"it is on {kind}, not on tmpfs", elsewhere)
    usage = psutil.disk_usage(str(folder))
    if not usage.total:
        return Finding("ok", "a tmpfs with no limit")
    detail = f"{format_size(usage.free)} free of {format_size(usage.total)}"
    if usage.free < GIB:
        fix = f"for file_system, 'mount -o remount,size=8G {folder}', or Docker's --shm-size=8g"
        return Finding("warning", detail, fix)
    return Finding("ok", detail)


def disk(stats: Stats | None) -> Finding:
    """Check the entries on disk. The daemon looks at their files, which only it can open."""
    if not stats:
        return Finding("skipped", "no daemon answers", "start the daemon, and run doctor again")
    if stats.disk_faults:
        fix = (
            "publish what was lost again; to forget these losses, remove "
            f"{Path(stats.data_dir, 'lost.json')} and run 'shmtensor-ctl restart'"
        )
        return Finding("warning", "; ".join(stats.disk_faults), fix)
    detail = f"{format_size(stats.disk_bytes)} in {stats.data_dir}"
    if stats.disk_bytes and _file_system_of(Path(stats.data_dir)) == "tmpfs":
        fix = "give the daemon a folder on a disk with --data-dir"
        return Finding("warning", f"{detail}, which is on tmpfs, and so ends with a reboot", fix)
    return Finding("ok", detail)


def _file_system_of(folder: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = Path(os.path.realpath(folder))
    return next((mounts[level] for level in (real, *real.parents) if level in mounts), "a disk")


def fd_limits(stats: Stats | None) -> Finding:
    """Check how many files this user's processes, and the daemon, may have open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    running = _fd_limit_of(stats.pid) if stats else None
    limit = running or hard  # a daemon raises its own limit to the hard one
    whose = "the daemon" if running else "a daemon started from here"
    detail = f"{soft} for your processes, and {limit} for {whose}"
    if limit < _DAEMON_FDS:
        fix = "raise LimitNOFILE= in the daemon's unit, or nofile in /etc/security/limits.conf"
        return Finding("warning", f"{detail}, which needs some for every entry and client", fix)
    if soft < _CLIENT_FDS:
        return Finding("warning", detail, f"run 'ulimit -n {hard}': share() takes one a storage")
    return Finding("ok", detail)


def _fd_limit_of(pid: int) -> int | None:
    match = re.search(r"Max open files +(\d+)", _proc_file(pid, "limits"))
    return int(match[1]) if match else None


def _proc_file(pid: int, name: str) -> str:
    """One of the daemon's files in /proc, or nothing if it cannot be read from here."""
    try:
        command, text = (
            Path(f"/proc/{pid}", each).read_text(errors="replace") for each in ("cmdline", name)
        )
    except OSError:
        return ""
    # If the daemon runs in another PID namespace, its pid may belong to an unrelated process here,
    # so the file counts only if the command line is the daemon's.
    return text if "shmtensord" in command else ""


def memory() -> Finding:
    """Check how much more memory this process may use.

    The kernel charges shared memory to the process that publishes it, and not to the daemon. So it
    is this process's limits that matter.
    """
    where, total, free = min(headroom.limits(), key=lambda limit: limit.free)
    detail = f"{where} has {format_size(free)} free of {format_size(total)}"
    fix = "free some with 'shmtensor-ctl prune', or raise MemoryMax= or the container's limit"
    try:
        headroom.require(MIB)
    except ShmTensorError:
        return Finding("failure", detail, fix)
    return Finding("warning", detail, fix) if free < _LITTLE_MEMORY else Finding("ok", detail)


def huge_pages() -> Finding:
    """Check for huge pages by allocating a segment of one, in the way that a publisher does.

    Trying is the only way to know, since no kernel setting tells whether it will work.
    """
    before = _huge_kib_mapped()
    try:
        handle = Handle(libc.memfd_create("shmtensor-doctor"))
        os.ftruncate(handle.fd, HUGE_PAGE)
        segment = HostWriter(handle, HUGE_PAGE)
        segment.fill()
    except (OSError, ShmTensorError) as error:
        fix = "free some memory, and check that no seccomp filter forbids memfd_create"
        return Finding("failure", f"shared memory cannot be allocated: {error}", fix)
    if _huge_kib_mapped() > before:
        return Finding("ok", f"a trial segment got a page of {format_size(HUGE_PAGE)}")
    return Finding(
        "warning",
        "a trial segment got small pages, so publishing and first reads are slower",
        "use Linux 6.1 or later, with no 'deny' in /sys/kernel/mm/transparent_hugepage/"
        "shmem_enabled; if memory is fragmented, write 1 to /proc/sys/vm/compact_memory",
    )


def _huge_kib_mapped() -> int:
    """How much shared memory this process maps with huge pages, which psutil does not report."""
    try:
        rollup = Path("/proc/self/smaps_rollup").read_text()
    except OSError:
        return 0
    match = re.search(r"ShmemPmdMapped: +(\d+)", rollup)
    return int(match[1]) if match else 0


def remove_ipc(uid: int, root: Path = Path("/")) -> Finding:
    """Check whether logging out would delete this user's file_system entries."""
    why = logind.why_files_stay(uid, root)
    if why:
        return Finding("ok", why)
    return Finding(
        "warning",
        "when you log out, logind deletes your files in /dev/shm, and so file_system entries",
        "run 'loginctl enable-linger', or set RemoveIPC=no in /etc/systemd/logind.conf",
    )


def cuda(devices: Path = Path("/dev")) -> Finding:
    """Check that torch can use a GPU, and that each GPU supports `cuda_vmm`.

    The check runs in a child process, because torch takes seconds to import, and a broken driver
    can hang or crash the process that uses it.
    """
    # Under WSL, the GPU's device file is /dev/dxg.
    if not any(os.path.exists(devices / name) for name in ("nvidiactl", "dxg")):
        fix = "for entries on a GPU, install NVIDIA's driver, or give the container --gpus"
        return Finding("skipped", "there is no GPU driver", fix)
    fix = "check 'nvidia-smi', CUDA_VISIBLE_DEVICES, and that torch is a CUDA build"
    command = [sys.executable, "-P", "-c", _CUDA_PROBE]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_CUDA_PATIENCE)
    except subprocess.TimeoutExpired:
        return Finding("warning", f"CUDA did not start within {_CUDA_PATIENCE} s", fix)
    if probe.returncode:
        why = probe.stderr.strip().rpartition("\n")[2]
        return Finding("warning", why or f"CUDA crashed, with status {probe.returncode}", fix)
    return Finding("ok", f"torch can use {probe.stdout.strip()}")
