"""Who may do what. Identity is the kernel's word on the side socket."""

import grp
import os
import pwd

from shmtensor._os.accounts import group_name, user_name
from shmtensor.errors import AccessDeniedError, InvalidRequestError
from shmtensord.state.model import Peer, Record, Terms

EVERYONE = -1


def is_admin(uid: int, groups: tuple[int, ...], admin_group: int | None) -> bool:
    return uid in (0, os.geteuid()) or admin_group in groups


def may_read(peer: Peer, record: Record) -> bool:
    return peer.uid == record.owner or record.terms.readers in (EVERYONE, *peer.groups)


def may_see(peer: Peer, record: Record) -> bool:
    return peer.admin or may_read(peer, record)


def require_owner(peer: Peer, owner: int, verb: str) -> None:
    if peer.uid != owner and not peer.admin:
        raise AccessDeniedError(
            f"only {user_name(owner)} or an admin may {verb} that user's entries"
        )


def require_reader(peer: Peer, record: Record, *, to_see: bool = False) -> None:
    if not (may_see if to_see else may_read)(peer, record):
        raise AccessDeniedError(
            f"{record.terms.name!r} belongs to {user_name(record.owner)}, "
            "who has not opened it to you with readers="
        )


def require_immutable(terms: Terms) -> None:
    if terms.readers is not None:
        raise InvalidRequestError(
            "readers= is for put() in host memory: other users could write to this entry"
        )


def uid_of(user: str | int) -> int:
    try:
        return int(user) if isinstance(user, int) or user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise InvalidRequestError(f"the daemon knows no user {user!r:.80}") from None


def gid_of(group: str | int) -> int:
    try:
        if group == "everyone":
            return EVERYONE
        return (
            int(group)
            if isinstance(group, int) or group.isdecimal()
            else grp.getgrnam(group).gr_gid
        )
    except (KeyError, ValueError):
        raise InvalidRequestError(f"the daemon knows no group {group!r:.80}") from None


def readers_name(gid: int | None) -> str | None:
    return None if gid is None else "everyone" if gid == EVERYONE else group_name(gid)
