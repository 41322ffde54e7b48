"""A request as its handler sees it."""

from dataclasses import dataclass
from typing import Any, get_args

from shmtensor._os.handles import Handle
from shmtensor._tree.devices import is_gpu
from shmtensor._wire import metadata
from shmtensor._wire.commands import ByName, GetMany, Publication
from shmtensor._wire.limits import GpuStrategy, HostStrategy, Strategy
from shmtensor.errors import InvalidRequestError
from shmtensord.net.side_socket import SideSocket
from shmtensord.state import access
from shmtensord.state.model import Key, Peer, Terms

_STRATEGIES = get_args(Strategy)
_GPU_STRATEGIES = get_args(GpuStrategy)


@dataclass(eq=False, slots=True)
class Incoming:
    """What a handler knows of a request besides its command."""

    id: str
    peer: Peer
    side: SideSocket
    handles: list[Handle]  # the fds that were sent ahead of it
    first_sent: float | None = None  # if it is a repeat, after a crash

    def owner(self, command: ByName[Any] | Publication[Any] | GetMany) -> int:
        """The uid whose names the command is about: by default, the sender's."""
        return self.peer.uid if command.owner is None else access.uid_of(command.owner)

    def key(self, command: ByName[Any]) -> Key:
        return Key(self.owner(command), command.name)

    def terms(self, command: Publication[Any], default_strategy: HostStrategy) -> Terms:
        """The command's terms, checked, and with users and groups as numbers."""
        gpu_strategy: Any = command.strategy if command.strategy in _GPU_STRATEGIES else None
        is_for_gpu = gpu_strategy or is_gpu(command.device)
        needs_memory = command.writable or command.kind != "tree" or is_for_gpu
        if needs_memory and default_strategy == "disk":
            default_strategy = "file_descriptor"
        strategy: Any = default_strategy if gpu_strategy else command.strategy or default_strategy
        if needs_memory and strategy == "disk":
            raise InvalidRequestError(
                "strategy='disk' is for snapshots on the host, and not for share(), queues, caches "
                "or GPUs; omit it, or store a copy with put(name, tree, strategy='disk', "
                "device='cpu')"
            )
        if strategy not in _STRATEGIES:
            raise InvalidRequestError(
                f"unknown strategy {strategy!r}; choose from {', '.join(_STRATEGIES)}"
            )
        packed = command.metadata or metadata.EMPTY
        return Terms(
            name=command.name,
            strategy=strategy,
            writable=command.writable,
            metadata=metadata.check(packed) if packed != metadata.EMPTY else packed,
            fingerprint=command.fingerprint,
            if_version=command.if_version,
            idle_ttl=command.idle_ttl,
            evictable=bool(command.evictable),
            device=command.device,
            owner=self.owner(command),
            readers=None if command.readers is None else access.gid_of(command.readers),
            keep=command.keep,
            kind=command.kind,
            part_of=command.part_of,
            origin=command.origin,
            is_derived=command.is_derived,
            gpu_strategy=gpu_strategy,
        )
