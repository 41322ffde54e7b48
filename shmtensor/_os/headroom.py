"""How much more memory this process can take.

Passing a cgroup's `memory.max` is an OOM kill, not an error. Passing its `memory.high` stalls the
process, since shared memory cannot be reclaimed without swap. So a publisher asks first.
"""

import functools
import mmap
import time
from pathlib import Path
from typing import Literal, NamedTuple

from shmtensor._os.limits import refusing
from shmtensor._units import KIB, MIB, format_size
from shmtensor.errors import OutOfSpaceError

_SPARE = 32 * MIB  # for the rest of the process, and for page tables
_UNLIMITED = 1 << 62
_MACHINE = "the machine"

# Looking takes longer than a small put. So each look that finds room also covers what follows it,
# up to this many bytes and seconds. `_SPARE` has room for that in 32 processes at once.
_COVERED_BYTES = MIB
_COVERED_SECONDS = 0.05
_covered_bytes = 0  # what is left of the last look's cover
_covered_until = 0.0

# A cgroup's files for its limits and usage, and the prefix of its hierarchical statistics.
_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}

Place = Literal["machine", "cgroup", "tmpfs", "disk"]


class Shortage(NamedTuple):
    """Memory that is missing, and the message for the user if it cannot be freed."""

    where: Place
    nbytes: int  # how many more must be free
    message: str


class Limit(NamedTuple):
    """The memory of the machine or of one cgroup, in bytes. Its file cache counts as free."""

    where: str
    total: int
    free: int


def limits(proc: Path = Path("/proc")) -> list[Limit]:
    """The machine's memory, and that of every limited cgroup that this process is in."""
    total, free = _counters(f"{proc}/meminfo", "MemTotal:", "MemAvailable:")
    found = [Limit(_MACHINE, total * KIB, free * KIB)]
    for kind, folder in _cgroups(proc):
        limit_files, usage_file, prefix = _FILES[kind]
        total, file = min((_limit_in(f"{folder}/{name}"), name) for name in limit_files)
        try:
            if total < _UNLIMITED:
                cache = _counters(
                    f"{folder}/memory.stat", f"{prefix}inactive_file", f"{prefix}active_file"
                )
                used = int(_read(f"{folder}/{usage_file}")) - sum(cache)
                found.append(Limit(f"the cgroup {folder} ({file})", total, max(total - used, 0)))
        except (OSError, ValueError, IndexError):  # a sandbox may give only some of the files
            continue
    return found


def shortage(nbytes: int) -> Shortage | None:
    """None if this process may go on to take so many bytes."""
    global _covered_bytes, _covered_until
    _covered_bytes -= nbytes + 2 * mmap.PAGESIZE  # for a part of a page, and the kernel's own needs
    if _covered_bytes >= 0 and time.monotonic() < _covered_until:
        return None
    with refusing():  # looking takes an fd
        tightest = min(limits(), key=lambda limit: limit.free)
    left = tightest.free - _SPARE - nbytes
    _covered_bytes = min(left, _COVERED_BYTES)
    _covered_until = time.monotonic() + _COVERED_SECONDS
    if left >= 0:
        return None
    return Shortage(
        "machine" if tightest.where == _MACHINE else "cgroup",
        -left,
        f"{format_size(nbytes)} more is needed, with {format_size(_SPARE)} to spare, and "
        f"{tightest.where} has {format_size(tightest.free)} free of "
        f"{format_size(tightest.total)}; free some memory or raise the limit",
    )


def require(nbytes: int) -> None:
    short = shortage(nbytes)
    if short:
        raise OutOfSpaceError(short.message)


def _read(path: str) -> bytes:
    """Paths are plain text here, since `pathlib` would take longer than the kernel does."""
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _limit_in(path: str) -> int:
    try:
        return int(_read(path))
    except (OSError, ValueError):  # there is no memory controller here, or the limit is "max"
        return _UNLIMITED


def _counters(path: str, *names: str) -> list[int]:
    """Look these up in a file in which each line is a name and a number."""
    words = _read(path).split()
    return [int(words[words.index(name.encode()) + 1]) for name in names]


def _cgroups(proc: Path) -> list[tuple[str, Path]]:
    """This process's memory cgroups and their ancestors, as far up as they are mounted."""
    try:
        return _mounted(proc, _read(f"{proc}/self/cgroup").decode(errors="replace"))
    except OSError:
        return []


@functools.lru_cache(1)
def _mounted(proc: Path, memberships: str) -> list[tuple[str, Path]]:
    """Find the folders for `memberships`, which is the text of /proc/self/cgroup."""
    found = []
    paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (proc / "self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            root, point = mount.split()[3:5]
            if paths[kind].is_relative_to(root):
                own = paths[kind].relative_to(root)
                found += [(kind, point / level) for level in (own, *own.parents)]
    return found
