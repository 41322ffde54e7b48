"""Hearing from followers, and reporting on them."""

from shmtensor._wire import commands
from shmtensor._wire.replies import FollowerListing, Reply
from shmtensor.errors import OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Steps
from shmtensord.state import access


def follow(context: Context, request: Incoming, command: commands.Follow) -> Reply:
    key = request.key(command)
    peer = request.peer
    followers = context.followers
    if not followers.has(peer, command.follower, key):
        if key.owner != peer.uid:  # or anyone could hold up another user's deploys
            access.require_reader(peer, context.store.find(key, command.version).record)
        if followers.count >= context.store.limits.max_leases:
            raise OutOfSpaceError(f"the daemon has {followers.count} followers; raise max_leases")
    followers.note(peer, key, command)
    return Reply()


def list_followers(
    context: Context, request: Incoming, command: commands.ListFollowers
) -> Steps[FollowerListing]:
    key = request.key(command)
    while True:
        current = context.store.find(key).record
        access.require_reader(request.peer, current, to_see=True)
        # Just after a restart, a list without the followers that are on their way would mislead.
        if not context.store.grace.awaits_clients:
            return FollowerListing(current.number, list(context.followers.of(key, current)))
        yield A_MOMENT
