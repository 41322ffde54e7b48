"""Interning: moving a model's memory onto the machine's one copy of the same bytes.

Binding gives a model other tensors. Interning leaves every tensor as it is, and exchanges the
memory under each *storage*, so that views, ties and subclasses follow by themselves.

    finding     the storages that a model or a tree uses
    verdicts    which of them may move, and why the others stay
    strays      what else has kept the address of their memory
    entries     which entry has the same bytes; publishing one if none has
    moves       comparing, copying and exchanging one storage's memory
    regions     an entry as it is mapped here, and letting go of one that is overwritten
    watching    letting go, in the same way, of an entry that a model was bound to
    pause       keeping other threads still during all of that

A GPU has no copy-on-write. Its shared memory is read-only, so only parameters move there:

    gpu_moves       comparing and exchanging their memory
    gpu_regions     giving them private memory again before a write
    gpu_remapping   doing that at the same addresses, for the sake of CUDA graphs

It rests on three rules. A name only leads to entries that may be equal, and a comparison of every
byte decides. A storage's memory is read or exchanged only while nothing can write to it. And
every step leaves the model whole, so that an error or an interrupt costs only the sharing.

This module imports no framework until it is called, since `client` imports it.
"""

import threading
from typing import Any

from shmtensor._models.interning import regions
from shmtensor._models.interning.report import InternReport
from shmtensor._session import forks
from shmtensor._session.connection import Connection

__all__ = ["InternReport", "intern", "let_go_if_overwritten", "watch"]

_turn = threading.RLock()


def intern(connection: Connection, module_or_tree: Any, *, on_gpus: bool = True) -> InternReport:
    """As `Client.intern`. With nothing left to move, it makes no request and pauses no thread."""
    from shmtensor._frameworks.torch import private
    from shmtensor._models.interning import entries, finding, gpu_regions, verdicts

    forks.notice()
    with _turn, private.plain_calls():
        regions.let_go_of_overwritten()
        gpu_regions.let_go_of_unused()
        with verdicts.judging(finding.find(module_or_tree), on_gpus) as (movable, tally):
            entries.move_all(connection, movable, tally)
        return tally.report()


def watch(model: Any) -> None:
    """Have `let_go_if_overwritten` and `intern` treat a model that was just bound as interned."""
    from shmtensor._frameworks.torch import private
    from shmtensor._models.interning import finding, watching

    forks.notice()
    with _turn, private.plain_calls():
        watching.watch(finding.find(model))


def let_go_if_overwritten() -> bool:
    """End the lease on each entry that this process has mostly overwritten or dropped.

    Its tensors keep their values and their addresses, in private memory. Returns whether there was
    such an entry. It is cheap enough to call at every step of a training loop.
    """
    forks.notice()
    if not _turn.acquire(blocking=False):
        return False
    try:
        return regions.let_go_of_overwritten()
    finally:
        _turn.release()


@forks.in_child
def _forget_the_turn() -> None:
    """The thread that had it does not exist in a forked child."""
    global _turn
    _turn = threading.RLock()
