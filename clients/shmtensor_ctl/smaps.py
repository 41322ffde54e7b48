"""What the kernel says of a process's mappings of segments."""

import re
from collections import Counter
from pathlib import Path

from shmtensor.sizes import KIB

_SEGMENT = re.compile(rb"memfd:shmtensor-(\w+)|/(\w+)\.segment\b")


def by_segment(pid: int | str, field: str) -> dict[str, int]:
    """One field of smaps in bytes, summed by segment id. Empty if smaps cannot be read."""
    try:
        lines = Path(f"/proc/{pid}/smaps").read_bytes().splitlines()
    except OSError:  # another user's process, or one that has just exited
        return {}
    totals: Counter[str] = Counter()
    wanted, segment = f"{field}:".encode(), None
    for line in lines:
        if not line[:1].isupper():  # a mapping's first line starts with its address
            match = _SEGMENT.search(line)
            segment = (match[1] or match[2]).decode() if match else None
        elif segment and line.startswith(wanted):
            totals[segment] += int(line.split()[1]) * KIB
    return totals
