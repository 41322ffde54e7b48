"""The names, numbers and sizes that both sides accept.

The daemon's supervisor imports this module, so it must stay free of msgspec and other libraries.
"""

import math
import os
from collections.abc import Collection
from typing import Literal

from shmtensor._units import MIB
from shmtensor.errors import InvalidRequestError

MAX_MESSAGE_BYTES = 64 * MIB
MAX_METADATA_BYTES = MIB
MAX_METADATA_DEPTH = 32
MAX_NAME_LENGTH = 255
MAX_PACKED_NEEDS_BYTES = 4 * MIB  # of the list of what a follower's module needs
MAX_SEGMENTS = 8192  # of one version
MAX_GPU_SEGMENT_BYTES = 1 << 44  # no quota bounds these, and their sum must fit in a message
MAX_BATCH = 100_000  # names in one `put_many` or `get_many`

DEFAULT_GRACE = 5.0  # seconds for which a restarted daemon waits for holders to connect again

HostStrategy = Literal["file_descriptor", "file_system", "disk"]
GpuStrategy = Literal["cuda_vmm", "cuda_ipc"]
Strategy = Literal[HostStrategy, GpuStrategy]  # the put option
MemoryKind = Strategy  # of one segment; each has a back end in the library and in the daemon


def new_id() -> str:
    """An id for a request, and so for the lease or the version that the request begins."""
    return os.urandom(12).hex()


def new_ids(count: int) -> list[str]:
    """As `new_id`, with one system call for all of them."""
    return os.urandom(12 * count).hex(" ", 12).split()


def check_name(name: object, what: str = "name") -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidRequestError(
            f"a {what} is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}"
        )
    return name


def check_wait(wait: float | None) -> float | None:
    """The `wait` option as the wire takes it: seconds, or None for forever."""
    if wait is not None and not (isinstance(wait, (int, float)) and wait >= 0):
        raise InvalidRequestError(f"wait is a number of seconds, or None for forever, not {wait!r}")
    return None if wait is None or wait == math.inf else float(wait)


def check_batch(names: Collection[object]) -> None:
    if len(names) > MAX_BATCH:
        raise InvalidRequestError(
            f"one call takes at most {MAX_BATCH} names, not {len(names)}; make several calls"
        )
    for name in names:
        check_name(name)
