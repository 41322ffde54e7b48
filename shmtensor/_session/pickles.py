"""How long the pickle of a lease, or of a queue or a stream with no name, keeps its version alive.

Each pickle has a transfer lease, which ends when the pickle is loaded.

- A pickle that is made in order to be sent may wait for long, so nothing else ends its lease.
- Any other may be made only for a hash, and never be loaded. So its lease *lapses*, a few seconds
  after the sender has let go of the version, or has pickled it again.
"""

import re
import sys
import time
import traceback
import weakref
from collections import deque

from shmtensor._os import unpatched
from shmtensor._session.chores import Chore
from shmtensor._session.holds import Grant, Hold, Ticket
from shmtensor._session.ledger import unclaimed
from shmtensor.errors import NotFoundError

LINGER = 5  # seconds

# The functions that pickle only in order to send, each after the name of its module.
_SENDER = re.compile(
    r".*\.reduction:dumps?"
    r"|torch\.multiprocessing\.queue:send"
    r"|shmtensor\.queue:encode"
    r"|shmtensor\._items\.loader\..*"
)


class _LapsingTicket(Ticket):
    """That of a plain pickle."""

    def claim(self, segment: int | None = None) -> Grant:
        try:
            return super().claim(segment)
        except NotFoundError as error:
            raise NotFoundError(
                f"{error}. A plain pickle keeps it for only {LINGER} s after the lease, queue or "
                "stream is dropped, so keep that until the pickle is loaded, or pass a name"
            ) from None


class _Countdown:
    """It starts when this object dies. At its end, the transfer lease with this id lapses."""

    def __init__(self, lease_id: str) -> None:
        weakref.finalize(self, _start_countdown, lease_id).atexit = False


_latest: weakref.WeakKeyDictionary[Hold, _Countdown] = weakref.WeakKeyDictionary()
_lapsing: deque[tuple[float, str]] = deque()  # each deadline with its lease's id, soonest first


def ticket_for(hold: Hold) -> Ticket:
    """What stands for the hold in the pickle that is being made."""
    is_sent = _is_being_sent()
    ticket = hold.transfer()
    if ticket.lease_id and not is_sent:
        _latest[hold] = _Countdown(ticket.lease_id)
        return _LapsingTicket(*ticket)
    return ticket


def _is_being_sent() -> bool:
    """Only the stack tells who is pickling.

    A reducer in multiprocessing's table would miss a plain pickle inside of its own, as wrappers
    around cloudpickle make. It would also miss Celery's and joblib's forks of multiprocessing,
    which each have their own `reduction` module.
    """
    return any(
        _SENDER.fullmatch(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _start_countdown(lease_id: str) -> None:
    if lease_id in unclaimed:
        _lapsing.append((time.monotonic() + LINGER, lease_id))
        _chore.start()


def _lapse_next() -> None:
    deadline, lease_id = _lapsing.popleft()
    unpatched.sleep(max(deadline - time.monotonic(), 0))
    transfer = unclaimed.pop(lease_id, None)
    if transfer:
        transfer.end()


_chore = Chore(_lapsing, _lapse_next)
