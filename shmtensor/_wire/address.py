"""A daemon's address is its runtime folder. Both sides check the folder before they trust it."""

import errno
import hashlib
import os
import socket
import stat
from pathlib import Path

from shmtensor._os import linux
from shmtensor._os.handles import Handle
from shmtensor._os.unpatched import Socket
from shmtensor.errors import AccessDeniedError, InvalidRequestError

VARIABLE = "SHMTENSOR_ADDRESS"

REQUEST_SOCKET = "requests.sock"
SIDE_SOCKET = "handles.sock"
LOCK = "lock"  # the file that a daemon locks, to keep a second one out of its folder

SYSTEM = Path("/run/shmtensor")

Address = str | os.PathLike[str]


def given(address: Address | None) -> Path | None:
    """The folder that the argument or the environment names, if either does."""
    text = os.environ.get(VARIABLE, "") if address is None else os.fspath(address)
    if "://" in text:
        raise InvalidRequestError(f"an address is the daemon's runtime folder, not {text!r}")
    try:
        return Path(text).expanduser().absolute() if text else None
    except RuntimeError:
        raise InvalidRequestError(
            f"the address {text!r} starts in no known home folder; give its whole path"
        ) from None


def default() -> Path:
    """The folder of this user's own daemon."""
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    # After su or sudo the variable may still name another user's folder.
    if runtime.is_absolute() and os.path.isdir(runtime) and runtime.stat().st_uid == os.geteuid():
        return runtime / "shmtensor"
    return Path(f"/tmp/shmtensor-{os.geteuid()}")


def digest_of(path: Path) -> str:
    """It stands for a daemon's address in the names of its other folders."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]


def default_data_folder(path: Path) -> Path:
    """The data folder of the daemon with this address, unless it is given another."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    return Path(state, "shmtensor", digest_of(path)).absolute()


def find() -> Path:
    """For a client: the user's own folder, unless only the system's daemon is there to reach."""
    own = default()
    return SYSTEM if os.access(SYSTEM / SIDE_SOCKET, os.W_OK) and not is_served(own) else own


def is_served(path: Path) -> bool:
    """Whether something listens there. It may be of any protocol, or too busy to answer."""
    try:
        folder = Handle(os.open(path, linux.O_PATH))
    except OSError:
        return False
    with Socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(inside(folder, SIDE_SOCKET)) in (0, errno.EAGAIN)


def open_folder(path: Path, *, create: bool = False, as_guest: bool = False) -> Handle:
    """Open a folder that no other user controls. Raises FileNotFoundError if there is none.

    With `as_guest`, a client also accepts the folder of another user's daemon, if that user has
    opened it to others, and if it lies where a stranger could not have created it.
    """
    try:
        if create and not os.path.lexists(path):
            path.mkdir(0o700, parents=True, exist_ok=True)
        link = path.lstat()
        folder = Handle(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not create:
            raise
        kind = AccessDeniedError if isinstance(error, PermissionError) else InvalidRequestError
        raise kind(f"cannot use the folder {path}: {error.strerror}") from None
    found = os.fstat(folder.fd)
    me = os.geteuid()
    hosted = (
        as_guest
        and found.st_mode & stat.S_IXOTH
        and (found.st_uid == link.st_uid == 0 or not path.parent.stat().st_mode & stat.S_IWOTH)
    )
    if not hosted and (found.st_uid != me or link.st_uid not in (me, 0)):
        owner = found.st_uid if found.st_uid != me else link.st_uid
        raise AccessDeniedError(
            f"the folder {path} belongs to uid {owner}, not to you (uid {me}); choose another"
        )
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise AccessDeniedError(
            f"other users can write to the folder {path} "
            f"(its mode is {stat.S_IMODE(found.st_mode):o}); run 'chmod 700' on it"
        )
    return folder


def inside(folder: Handle, name: str) -> str:
    """A path into the very folder that was checked, and short enough for a socket's 107 bytes."""
    return f"/proc/self/fd/{folder.fd}/{name}"
