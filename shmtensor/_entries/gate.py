"""The rule by which `update`, `clone` and `rollback` spare the modules that follow a name."""

import re
import zlib

import msgspec

from shmtensor._entries.draft import Draft
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.needs import Needs, why_not
from shmtensor._wire.commands import ListFollowers
from shmtensor.errors import InvalidRequestError

_UNREADABLE = (zlib.error, msgspec.DecodeError, ValueError, TypeError, AttributeError)
_BAD_PATTERN = (re.error, OverflowError, RecursionError)


def require_bindable(draft: Draft, manifest: Manifest, cure: str) -> None:
    """Refuse a version that a following module could not bind, which would leave it behind."""
    name = draft.terms.name
    if not name:
        return
    command = ListFollowers(name, draft.terms.owner, with_needs=True)
    listing = draft.hold.connection.call(command).reply
    # Workers of one model have the same needs. One that is stuck already holds up no deploy, or a
    # single forgotten worker would block them all.
    live = {
        needs: follower
        for follower, needs in zip(listing.followers, listing.needs, strict=False)
        if needs and not follower.error
    }
    for needs, follower in live.items():
        try:
            reason = why_not(Needs.decode(needs), manifest)
        except _UNREADABLE + _BAD_PATTERN:
            continue  # it cannot say what it needs; if it gets stuck, its status will show that
        if reason:
            where = f"in pid {follower.pid}" if follower.pid else f"on {follower.hostname}"
            raise InvalidRequestError(
                f"cannot publish {name!r}, since the module that follows it {where} could not "
                f"bind the result: {reason}; {cure}"
            )
