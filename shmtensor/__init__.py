"""One copy of your tensors in shared memory, for every process on the machine."""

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
from shmtensor.lease import Lease

__version__ = "0.1.0"

__all__ = [
    "AccessDeniedError",
    "CheckpointError",
    "Client",
    "DaemonUnavailableError",
    "DeviceError",
    "Entry",
    "Holder",
    "InvalidRequestError",
    "Lease",
    "NotFoundError",
    "OutOfSpaceError",
    "ShmTensorError",
    "Stats",
    "VersionConflictError",
    "connect",
]
