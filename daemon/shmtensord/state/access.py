"""Who may do what. The kernel tells us the user and the groups behind each side socket."""

import contextlib
import grp
import os
import pwd
from collections.abc import Callable

from shmtensor._os.accounts import group_name, user_name
from shmtensor.errors import AccessDeniedError, InvalidRequestError
from shmtensord.state.model import Peer, Record, Terms

EVERYONE = -1


def is_admin(uid: int, groups: tuple[int, ...], admin_group: int | None) -> bool:
    return uid in (0, os.geteuid()) or admin_group in groups


def may_read(peer: Peer, record: Record) -> bool:
    return peer.uid == record.owner or record.terms.readers in (EVERYONE, *peer.groups)


def may_see(peer: Peer, record: Record) -> bool:
    """An admin may list and describe any entry, though not read its tensors."""
    return peer.admin or may_read(peer, record)


def command_seen_by(viewer: Peer | None, peer: Peer) -> str:
    """Arguments may hold secrets, so only the process's own user and root get them."""
    if viewer and viewer.uid in (peer.uid, 0):
        return peer.command
    # Not by the shell's rules: a process that sets its own title has all of it as one quoted word.
    program, _, _ = peer.command.partition(" ")
    return program.strip("'")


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


def require_no_readers(terms: Terms) -> None:
    """For memory that whoever can read could also write: from `share`, or on a GPU.

    Under `cuda_vmm` too, since each process chooses the access of its own mapping.
    """
    if terms.readers is not None:
        raise InvalidRequestError(
            "readers= is for put() in host memory: other users could write to this entry"
        )


def uid_of(user: str | int) -> int:
    return _id_of(user, "user", lambda name: pwd.getpwnam(name).pw_uid)


def gid_of(group: str | int) -> int:
    if group == "everyone":
        return EVERYONE
    return _id_of(group, "group", lambda name: grp.getgrnam(name).gr_gid)


def _id_of(account: str | int, kind: str, look_up: Callable[[str], int]) -> int:
    """The number of a user or a group, which is given by name or by number."""
    with contextlib.suppress(KeyError, ValueError):
        found = (
            int(account) if isinstance(account, int) or account.isdecimal() else look_up(account)
        )
        if found < 1 << 32:
            return found
    raise InvalidRequestError(f"the daemon knows no {kind} {account!r:.80}")


def readers_name(gid: int | None) -> str | None:
    if gid is None:
        return None
    return "everyone" if gid == EVERYONE else group_name(gid)
