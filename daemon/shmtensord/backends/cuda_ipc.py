"""The `cuda_ipc` strategy: segments on a GPU, which that GPU's keeper allocates and exports."""

import re
import select
from collections.abc import Callable

from shmtensor._wire.replies import DeviceHandle
from shmtensor.errors import InvalidRequestError
from shmtensord.backends.base import Backend, Lifetime, OnExport
from shmtensord.backends.keeper_messages import KeeperAnswer, KeeperOrder
from shmtensord.backends.keepers import Keepers
from shmtensord.state.model import Segment

DEVICE = re.compile(r"cuda:GPU-[0-9a-f-]{36}")


class GpuBackend(Backend):
    """Passes each step on to a keeper. `on_device_lost` is called if one dies."""

    def __init__(self, epoll: select.epoll, on_device_lost: Callable[[str], None]) -> None:
        self.keepers = Keepers(epoll, on_device_lost)
        self._allocated: set[str] = set()

    def lifetime(self, *, writable: bool) -> Lifetime:
        return Lifetime.SERVING_PROCESS

    def allocate(self, segment: Segment) -> None:
        """Nothing happens yet. The keeper allocates a segment when it is first exported."""

    def export(self, segment: Segment, lease_id: str, on_export: OnExport) -> None:
        keeper = self.keepers.get(segment.device) or self.keepers.start(segment.device)
        keeper.segments.add(segment.id)
        keeper.leases.add(lease_id)

        def answered(answer: KeeperAnswer) -> None:
            if answer.handle and segment.id in keeper.segments:  # else it was freed meanwhile
                self._allocated.add(segment.id)
            reply = DeviceHandle(answer.handle, error=answer.error, message=answer.message)
            on_export(reply, answer.shortfall or 0)

        keeper.ask(KeeperOrder("export", segment.id, segment.size, lease_id), answered)

    def check(self, segment: Segment, *, writable: bool) -> None:
        if segment.id not in self._allocated:
            raise InvalidRequestError("a segment on a GPU was never exported, so never filled")

    def seal(self, segment: Segment, owner: int, *, writable: bool) -> None:
        """A GPU has no way to forbid writes."""

    def release(self, lease_id: str) -> None:
        """A lease has ended, so take back any handles that were exported for it."""
        for keeper in self.keepers.values():
            if lease_id in keeper.leases:
                keeper.leases.remove(lease_id)
                keeper.ask(KeeperOrder("release", lease=lease_id))

    def free(self, segment: Segment) -> None:
        self._allocated.discard(segment.id)
        keeper = self.keepers.get(segment.device)
        if keeper and segment.id in keeper.segments:
            keeper.segments.remove(segment.id)
            keeper.ask(KeeperOrder("free", segment.id))

    def close(self) -> None:
        self.keepers.close()
