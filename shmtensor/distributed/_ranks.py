"""The ranks of a process group, going through steps that succeed or fail for all of them.

Everything is point to point. A collective cannot say which rank died, leaves those that are not
its neighbours waiting, and would need a new group to reach only one rank on each node.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import msgpack
import torch
import torch.distributed as dist

from shmtensor.distributed._links import Inbound, Outbound
from shmtensor.errors import BY_NAME, InvalidRequestError, ShmTensorError

Message = dict[str, Any]  # plain data, which msgpack can carry


class Ranks:
    """All ranks here are global ones."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise InvalidRequestError("call torch.distributed.init_process_group() first")
        self.own = dist.get_rank()
        if dist.get_rank(group) < 0:
            raise InvalidRequestError(f"rank {self.own} is not in the group; only its ranks call")
        backends = dist.get_backend_config(group)
        if "cpu:" not in backends:
            raise InvalidRequestError(
                f"the group ({backends}) cannot send host memory; make one with "
                "torch.distributed.new_group(backend='gloo'), and pass it as group="
            )
        self.group = group or dist.group.WORLD
        self.all: list[int] = dist.get_process_group_ranks(self.group)

    def agree(self, step: Callable[[], Any]) -> dict[int, Any]:
        """Every rank's result of `step`, which is plain data. If one raises, all raise."""
        cause = None
        try:
            outcome = {"result": step()}
        except Exception as error:
            cause = error
            outcome = _failure(error)
        outcomes = dict(zip(self.all, self._gather(outcome), strict=True))
        failed = [rank for rank in self.all if "error" in outcomes[rank]]
        if failed:
            first = outcomes[failed[0]]
            others = f" (ranks {failed[1:]} failed too)" if failed[1:] else ""
            message = f"rank {failed[0]}: {first['message']}{others}"
            raise BY_NAME.get(first["error"], ShmTensorError)(message) from cause
        return {rank: outcome["result"] for rank, outcome in outcomes.items()}

    def _gather(self, own: Message) -> list[Message]:
        """Every rank's message. The first rank collects them, and sends the list to the others."""
        hub, *others = self.all
        if self.own != hub:
            self._tell(hub, msgpack.packb(own))
            return list(self._hear(hub))
        outcomes = [own]
        for rank in others:
            try:
                outcomes.append(self._hear(rank))
            except ShmTensorError as error:
                outcomes.append(_failure(error))
        packed = msgpack.packb(outcomes)
        for rank in others:
            # The rest must hear the same. The next step finds a rank that has died since.
            with contextlib.suppress(ShmTensorError):
                self._tell(rank, packed)
        return outcomes

    def _tell(self, rank: int, packed: bytes) -> None:
        with contextlib.closing(Outbound(self.group, rank)) as sender:
            for part in (len(packed).to_bytes(8), packed):
                sender.send(torch.frombuffer(bytearray(part), dtype=torch.uint8))

    def _hear(self, rank: int) -> Any:
        def read(nbytes: int) -> bytearray:
            buffer = bytearray(nbytes)
            if buffer:  # empty if the rank died before it gave a size
                wait = receiver.receive(torch.frombuffer(buffer, dtype=torch.uint8))
                wait()
            return buffer

        with contextlib.closing(Inbound(self.group, rank)) as receiver:
            packed = read(int.from_bytes(read(8)))
        return msgpack.unpackb(packed)


def _failure(error: Exception) -> Message:
    known = error if isinstance(error, ShmTensorError) else ShmTensorError(repr(error))
    return {"error": type(known).__name__, "message": str(known)}
