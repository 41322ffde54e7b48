"""Taking a lock, and taking it again after a restart. The loop ends locks, as it does leases."""

from shmtensor._wire import commands
from shmtensor._wire.limits import check_name
from shmtensor._wire.replies import Reply
from shmtensor.errors import NotFoundError
from shmtensord.net.context import Context
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Change, Steps
from shmtensord.state import locks
from shmtensord.state.model import Key, Peer


def lock(context: Context, request: Incoming, command: commands.Lock) -> Steps[Reply]:
    store = context.store
    key = Key(request.peer.uid, command.name)
    while True:
        holder = store.locks.holder(key)
        if holder:
            taken = f"{key.name!r} is still being built, by pid {holder.pid}, which has its lock"
            yield Change(locks.topic_of(key), NotFoundError(taken))
        elif store.grace.awaits_clients:  # one of them may have held it before the restart
            yield A_MOMENT
        else:
            store.locks.acquire(request.peer, request.id, key)
            return Reply()


def take_again(context: Context, peer: Peer, lock_id: str, prefixed_name: str) -> None:
    """A holder that comes back after the grace may find its lock taken, and goes on without it."""
    key = Key(peer.uid, check_name(prefixed_name.removeprefix(commands.LOCK_PREFIX)))
    if not context.store.locks.holder(key):
        context.store.locks.acquire(peer, lock_id, key)
