"""One copy of your tensors in shared memory, for every process on the machine.

    client = shmtensor.connect()
    client.put("weights", model.state_dict())  # in one process
    tensors = client.get("weights")  # in any other, with no copy

`Client` has the calls. `Queue` passes each item to one process, and `Stream` to many. `data` has
datasets and a loader, `hf` shares Hugging Face models, and `distributed` copies an entry to other
machines.
"""

import importlib
from typing import TYPE_CHECKING

from shmtensor import _stored_pickles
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
    "InternReport",
    "InvalidRequestError",
    "Lease",
    "ModuleFollower",
    "NotFoundError",
    "OutOfSpaceError",
    "Queue",
    "ShmTensorError",
    "Stats",
    "Stream",
    "Subscriber",
    "SubscriberStatus",
    "VersionConflictError",
    "Watch",
    "allow_types",
    "connect",
    "empty_parameters",
    "named_tuple",
    "unshared",
]

_stored_pickles.install()

# The other names are imported on first use. The daemon imports this package too, and must stay
# small, and three of the submodules import a framework.
_HOMES = {
    "client": ["Client", "allow_types", "connect", "empty_parameters", "unshared"],
    "_wire.entry": ["Entry", "FollowerStatus", "Holder", "Stats", "SubscriberStatus"],
    "_entries.following": ["Follower"],
    "_models.following_modules": ["ModuleFollower"],
    "_models.interning": ["InternReport"],
    "_entries.lease": ["Lease"],
    "_tree.node_types": ["named_tuple"],
    "queue": ["Queue"],
    "_stream": ["Stream", "Subscriber"],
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
    from shmtensor._models.interning import InternReport
    from shmtensor._stream import Stream, Subscriber
    from shmtensor._tree.node_types import named_tuple
    from shmtensor._wire.entry import Entry, FollowerStatus, Holder, Stats, SubscriberStatus
    from shmtensor.client import Client, allow_types, connect, empty_parameters, unshared
    from shmtensor.queue import Queue
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _HOMES.items():
            if name in names:
                home = importlib.import_module(f"{__name__}.{module}")
                globals()[name] = getattr(home, name)  # so that the next use does not come here
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
