"""How much more memory this process can take.

Passing a cgroup's limit is an OOM kill, not an error, so a publisher asks first.
"""

import functools
from pathlib import Path
from typing import NamedTuple

from shmtensor.errors import OutOfSpaceError
from shmtensor.sizes import KIB, MIB, format_size

_SPARE = 32 * MIB  # for the rest of the process, and for page tables
_UNLIMITED = 1 << 62

# A cgroup's files for its limit and usage, and the prefix of its hierarchical statistics.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Limit(NamedTuple):
    where: str
    total: int
    free: int


def limits(proc: Path = Path("/proc")) -> list[Limit]:
    """The machine's memory, and that of every limited cgroup that this process is in."""
    meminfo = _counters(proc / "meminfo")
    found = [Limit("the machine", meminfo["MemTotal:"] * KIB, meminfo["MemAvailable:"] * KIB)]
    for kind, folder in _cgroups(proc):
        limit_file, usage_file, prefix = _FILES[kind]
        try:
            total = int((folder / limit_file).read_text())
            if total < _UNLIMITED:
                stat = _counters(folder / "memory.stat")
                cache = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                used = int((folder / usage_file).read_text()) - cache
                found.append(Limit(f"the cgroup {folder}", total, max(total - used, 0)))
        except (OSError, ValueError, KeyError):  # no memory controller here, or the limit is "max"
            continue
    return found


def require(nbytes: int) -> None:
    tightest = min(limits(), key=lambda limit: limit.free)
    if nbytes + _SPARE > tightest.free:
        raise OutOfSpaceError(
            f"{format_size(nbytes)} more is needed, with {format_size(_SPARE)} to spare, and "
            f"{tightest.where} has {format_size(tightest.free)} free of "
            f"{format_size(tightest.total)}; free some memory or raise the limit"
        )


def _counters(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}


def _cgroups(proc: Path) -> list[tuple[str, Path]]:
    """This process's memory cgroups and their ancestors, as far up as they are mounted."""
    try:
        return _mounted(proc, (proc / "self/cgroup").read_text(errors="replace"))
    except OSError:
        return []


@functools.lru_cache(1)
def _mounted(proc: Path, memberships: str) -> list[tuple[str, Path]]:
    found, paths = [], {}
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
