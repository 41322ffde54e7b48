"""Sends to one rank, and receives from one, that end at once if it dies.

When a peer dies, gloo fails the operations that have not begun, but leaves one that is half done
waiting for the group's timeout. So each end waits first for an empty message, which cannot be half
done: the receiver for one behind each tensor, and the sender for one that answers them all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmtensor.errors import ShmTensorError

_FIRST_TAG = 0x5348_0000  # far from the tags of the user's own messages
_EMPTY = torch.empty(0, dtype=torch.uint8, device="cpu")


class _Link:
    """Only `close` raises, so that a dead rank cannot stop what is owed to the others."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int) -> None:
        self._group = group
        self._rank = rank
        self._failure = ""

    def _start(self, operation: Callable[..., Any], data: Tensor, tag: int) -> Any:
        return self._try(operation, data, self._rank, self._group, _FIRST_TAG + tag)

    def _wait(self, *works: Any) -> None:
        for work in works:
            if work:
                self._try(work.wait)

    def _try(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call it, unless the link has failed. A failure is noted for `close` to raise."""
        try:
            return None if self._failure else function(*arguments)
        except RuntimeError as error:
            self._failure = f"rank {self._rank} died or timed out: {error}"

    def _check(self) -> None:
        if self._failure:
            raise ShmTensorError(self._failure)


class Outbound(_Link):
    """Sends to one rank."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int) -> None:
        super().__init__(group, rank)
        self._works: list[Any] = []

    def send(self, data: Tensor, tag: int = 0) -> None:
        """Start to send. Only `close` waits for it."""
        self._works.extend([self._start(dist.isend, each, tag) for each in (data, _EMPTY)])

    def close(self) -> None:
        self._wait(self._start(dist.irecv, _EMPTY, 0), *self._works)
        self._works.clear()
        self._check()


class Inbound(_Link):
    """Receives from one rank."""

    def receive(self, data: Tensor, tag: int = 0) -> Callable[[], None]:
        """Start to receive, and return a function that waits. Each thread needs its own tag."""
        work = self._start(dist.irecv, data, tag)
        return partial(self._wait, self._start(dist.irecv, _EMPTY, tag), work)

    def close(self) -> None:
        self._wait(self._start(dist.isend, _EMPTY, 0))
        self._check()
