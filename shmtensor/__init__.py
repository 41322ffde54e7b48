"""One copy of your tensors in shared memory, for every process on the machine."""

import importlib
from typing import TYPE_CHECKING

from shmtensor.errors import (
    AccessDeniedError,
    CheckpointError,
    DaemonUnavailableError,
    DeviceError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
    ShmTensorError,
    VersionConflictError,
)

__version__ = "0.2.0"

__all__ = [
    "AccessDeniedError",
    "CheckpointError",
    "Client",
    "DaemonUnavailableError",
    "DeviceError",
    "Entry",
    "Follower",
    "FollowerStatus",
    "Holder",
    "InvalidRequestError",
    "Lease",
    "ModuleFollower",
    "NotFoundError",
    "OutOfSpaceError",
    "Queue",
    "ShmTensorError",
    "Stats",
    "VersionConflictError",
    "Watch",
    "allow_types",
    "connect",
    "empty_parameters",
    "unshared",
]

# The other names are imported on first use. The daemon imports this package too, and must stay
# small, and three of the submodules import a framework.
_HOMES = {
    "client": ["Client", "allow_types", "connect", "empty_parameters", "unshared"],
    "_wire.entry": ["Entry", "FollowerStatus", "Holder", "Stats"],
    "_entries.following": ["Follower"],
    "_models.following_modules": ["ModuleFollower"],
    "_entries.lease": ["Lease"],
    "queue": ["Queue"],
    "_entries.watching": ["Watch"],
    "data": [],
    "distributed": [],
    "hf": [],
}

if TYPE_CHECKING:
    from shmtensor import data as data
    from shmtensor import distributed as distributed
    from shmtensor import hf as hf
    from shmtensor._entries.following import Follower
    from shmtensor._entries.lease import Lease
    from shmtensor._entries.watching import Watch
    from shmtensor._models.following_modules import ModuleFollower
    from shmtensor._wire.entry import Entry, FollowerStatus, Holder, Stats
    from shmtensor.client import Client, allow_types, connect, empty_parameters, unshared
    from shmtensor.queue import Queue
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(__getattr__(module), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
