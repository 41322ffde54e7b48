"""One copy of your tensors in shared memory, for every process on the machine."""

import importlib
from contextlib import AbstractContextManager
from types import ModuleType

from shmtensor import _moved
from shmtensor.client import Client, connect
from shmtensor.entry import Entry, Holder, Stats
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
from shmtensor.following import Follower
from shmtensor.following_modules import ModuleFollower
from shmtensor.lease import Lease
from shmtensor.watching import Watch

__version__ = "0.1.0"

_moved.install()

__all__ = [
    "AccessDeniedError",
    "CheckpointError",
    "Client",
    "DaemonUnavailableError",
    "DeviceError",
    "Entry",
    "Follower",
    "Holder",
    "InvalidRequestError",
    "Lease",
    "ModuleFollower",
    "NotFoundError",
    "OutOfSpaceError",
    "ShmTensorError",
    "Stats",
    "VersionConflictError",
    "Watch",
    "connect",
    "empty_parameters",
    "unshared",
]


def empty_parameters() -> AbstractContextManager[None]:
    """Modules that this thread builds inside get their parameters on the meta device.

    Unlike under `torch.device("meta")`, their buffers and other tensors are real.
    """
    from shmtensor._frameworks.torch import modules

    return modules.empty_parameters()


def unshared(module_or_tree: object) -> list[str]:
    """The names of the tensors that are private copies, and not in a daemon's memory."""
    from shmtensor._models import weights as models

    return models.unshared(module_or_tree)


def __getattr__(name: str) -> ModuleType:
    if name in ("data", "distributed", "hf"):  # these import a framework, so they load on first use
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
