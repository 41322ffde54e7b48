"""Give a new file the permissions, group and owner of the files that it replaces."""

import contextlib
import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ACL = "system.posix_acl_access"


class Access(NamedTuple):
    """Who may use a file."""

    mode: int
    uid: int
    gid: int
    acl: bytes | None


def common(paths: Sequence[Path]) -> Access | None:
    """Access for only those who may use every one of the files. None if there are no files."""
    found = [_of(path) for path in paths if path.is_file()]
    if not found:
        return None
    mode = 0o777
    for each in found:
        mode &= each.mode
    result = found[0]._replace(mode=mode)
    if len({(each.gid, each.acl) for each in found}) == 1:
        return result
    return _for_any_group(result, has_acl=any(each.acl for each in found))


def grant(fd: int, access: Access) -> None:
    """Open up a private file. The group comes first, so that no other group ever gets its bits."""
    try:
        os.fchown(fd, -1, access.gid)
    except OSError:
        if os.fstat(fd).st_gid != access.gid:
            access = _for_any_group(access, has_acl=bool(access.acl))
    if access.acl:
        try:
            os.setxattr(fd, _ACL, access.acl)
        except OSError:  # it may name users that this container cannot
            access = _for_any_group(access, has_acl=True)
    if not access.acl and _acl(fd):  # inherited from the folder
        os.removexattr(fd, _ACL)
    if os.fstat(fd).st_mode & 0o777 != access.mode:  # a mount with fixed modes may refuse the call
        os.fchmod(fd, access.mode)
    with contextlib.suppress(OSError):  # only root may give a file away
        os.fchown(fd, access.uid, -1)


def _of(path: Path) -> Access:
    status = path.stat()
    return Access(status.st_mode & 0o777, status.st_uid, status.st_gid, _acl(path))


def _acl(file: Path | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


def _for_any_group(access: Access, has_acl: bool) -> Access:
    """Narrow the access so that no one gains any, whichever group the file ends up in."""
    shared = 0 if has_acl else (access.mode >> 3) & access.mode & 0o7
    return access._replace(mode=access.mode & 0o700 | shared << 3 | shared, acl=None)
