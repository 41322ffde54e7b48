"""Hearing from followers, and reporting on them."""

import time

from shmtensor._wire import commands
from shmtensor._wire.replies import FollowerListing, Reply, Straggler, Stragglers
from shmtensor.errors import OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Steps
from shmtensord.state import access
from shmtensord.state.followers import standing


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
        current = None
        if command.with_needs and key not in context.store.current:
            access.require_owner(request.peer, key.owner, "publish")
        else:
            current = context.store.find(key).record
            access.require_reader(request.peer, current, to_see=True)
        # Just after a restart, a list without the followers that are on their way would mislead.
        if not context.store.grace.awaits_clients:
            break
        yield A_MOMENT
    statuses = list(context.followers.of(key, current, request.peer))
    listing = FollowerListing(current.number if current else 0, statuses)
    if command.with_needs:
        listing.needs = [report.needs for _, report in context.followers.reports(key)]
    return listing


def list_stragglers(
    context: Context, request: Incoming, command: commands.ListStragglers
) -> Steps[Stragglers]:
    while context.store.grace.awaits_clients:
        yield A_MOMENT
    listing = Stragglers(0, [])
    for key in context.followers.names():
        version = context.store.current.get(key)
        if version and access.may_see(request.peer, version.record):
            current = version.record
            age = time.monotonic() - (current.published or 0)
            for status in context.followers.of(key, current, request.peer):
                listing.count += 1
                if standing(status, current) != "current":
                    listing.stragglers.append(Straggler(key.name, current.number, age, status))
    return listing
