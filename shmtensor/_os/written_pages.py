"""Which parts of a copy-on-write mapping this process has copied, by writing to them."""

import contextlib
import re

from shmtensor._os.memory import private_pages

_REGION = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) .*?^Anonymous: +(\d+).*?^Swap: +(\d+)", re.MULTILINE | re.DOTALL
)


def written_ranges(address: int, nbytes: int) -> list[tuple[int, int]]:
    """As `private_pages`, but empty whenever the kernel's totals show that nothing was written.

    A process that has changed its user may not read its page map, but can still read the totals.
    """
    if ranges := private_pages(address, nbytes):
        with contextlib.suppress(OSError), open("/proc/self/smaps", "rb") as smaps:
            copied = [
                int(anonymous) + int(swapped)
                for start, stop, anonymous, swapped in _REGION.findall(smaps.read())
                if int(start, 16) < address + nbytes and address < int(stop, 16)
            ]
            if copied and not any(copied):
                return []
    return ranges
