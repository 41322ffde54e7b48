"""Taking a parcel's slot in the trainer, so that an exception at any step cannot lose the slot.

The unpickler makes a *receipt* for the slot before any bytecode of ours runs. A receipt that dies
before the slot is held leaves its claim behind, and the next batch to arrive frees that slot.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmtensor._items.receiver import Receiver, Use
from shmtensor._tree.leaves import Buffer
from shmtensor.errors import NotFoundError

# The trainer's pid, the route to its receiver, the arena's id, the slot, and our views of that.
Claim = tuple[int, Any, str, int, list[Use]]
FindReceiver = Callable[[Any], Receiver | None]

_unclaimed: list[Claim] = []


class Receipt(list[Claim]):
    """It has one claim, until that is settled. Making it and dropping it run no bytecode."""

    __del__ = property(partial(partial, _unclaimed.extend))


class Blank:
    """Unpickles as a `Receipt`."""

    def __init__(self, route: Any, arena_id: str, slot: int) -> None:
        self._claim: tuple[Any, ...] = (_ReadersPid(), route, arena_id, slot, [])

    def __reduce__(self) -> tuple[Any, ...]:
        return Receipt, ([self._claim],)


class _ReadersPid:
    def __reduce__(self) -> tuple[Any, ...]:
        return os.getpid, ()


def forked() -> RuntimeError:
    return RuntimeError(
        "this process was forked while a batch was on its way, and that batch is its parent's; "
        "iterate over the DataLoader anew"
    )


def redeem(receipt: Receipt, find: FindReceiver) -> Buffer | None:
    """The slot's bytes, or None if its receiver has gone."""
    while _unclaimed:
        _free_one_unclaimed(find)
    use = _hold(receipt[0], find)
    receipt.clear()
    return None if use is None else np.frombuffer(use, np.uint8)


def _hold(claim: Claim, find: FindReceiver) -> Use | None:
    pid, route, arena_id, slot, uses = claim
    receiver = find(route)
    if receiver is None:
        return None
    receiver.tidy(-math.inf)  # it forgets the arenas that the workers have given up
    while True:
        arena = receiver.claim(arena_id)
        if pid != os.getpid():  # a fork after this check makes `hold` fail, so we check again
            raise forked()
        use = arena.view(slot)
        uses.append(use)
        if arena.hold(slot, use):
            return use


def _free_one_unclaimed(find: FindReceiver) -> None:
    receipt = Receipt()
    with contextlib.suppress(IndexError, NotFoundError):  # a nested call was first, or it is gone
        receipt.extend(map(operator.call, [_unclaimed.pop]))  # in one step
        pid, *_, uses = receipt[0]
        is_held = any("finalize" in vars(use) for use in uses)  # and so is freed when that dies
        if pid == os.getpid() and not is_held:
            _hold(receipt[0], find)
    receipt.clear()
