"""A repeated `get`, which makes no request. `_wire/permits.py` says why it is never stale.

A permit comes with an ordinary get, and is remembered with the manifest and a path to each segment.
Where it can, that path leads through the daemon's own fd or the file's name. This process then
keeps no memory alive, even if it is stopped. Otherwise it keeps an fd, but only of a small segment.

Nothing here takes a lock, so a finalizer or a signal handler may get too.
"""

import contextlib
import itertools
import os
import resource
import time
import weakref
from typing import Any

from shmtensor._frameworks import trees
from shmtensor._frameworks.trees import Blueprint, Viewing
from shmtensor._os import locks, openings, unpatched
from shmtensor._os.handles import Handle
from shmtensor._os.late_imports import np
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import MappedSegment, Mode, clear_all_of
from shmtensor._session import forks
from shmtensor._session.channel import Channel
from shmtensor._session.chores import Chore
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Hold
from shmtensor._units import KIB, MIB
from shmtensor._wire import permits
from shmtensor._wire.commands import Get
from shmtensor._wire.permits import Board
from shmtensor._wire.replies import Permit, VersionReply
from shmtensor.errors import OutOfSpaceError, ShmTensorError

MISS: Any = object()  # None is a tree too

_MOST_REMEMBERED = 2 * permits.SLOTS
_MOST_FDS = 32
_MOST_BYTES = 16 * MIB  # of the manifests, and of the segments whose fds are kept
_SMALL = 32 * KIB  # so many manifests of this size need no counting
_UNUSED_SECONDS = 0.7
_ROUND = 0.2  # seconds
# The daemon may just have closed the fd in a path, and given its number to any other file.
_OPEN = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY

_Key = tuple[weakref.ref[Channel], str, str | int | None]


class RepeatHold(Hold):
    """A repeated get's lease. The daemon finds it by its mark, so it is never released."""

    def __init__(self, connection: Connection, version_id: str, mark: int) -> None:
        self.connection = connection
        self.version_id = version_id
        self._mark = mark
        self._ledger = connection.ledger
        self._ledger.repeated.add(self)

    @property
    def id(self) -> str:  # type: ignore[override]
        return permits.repeat_id(self._mark)


class Remembered:
    """A permit, and all that it takes to build its version's tree again."""

    def __init__(self, board: Board, permit: Permit, reply: VersionReply) -> None:
        self.board = board
        self.permit = permit
        self.reply = reply
        self.paths: list[str] = []
        self.files: list[os.stat_result] = []  # what each path must lead to
        self.handles: list[Handle] = []  # those that the paths lead through
        self.nbytes = len(reply.manifest)
        self.used = time.monotonic()
        self._marks = itertools.count(permit.mark + 1)
        self._prepared: tuple[Viewing, Mode, Blueprint] | None = None

    def is_valid(self) -> bool:
        return self.board.words[self.permit.slot] == self.permit.mark

    def get(self, connection: Connection, channel: Channel, viewing: Viewing) -> Any:
        """The tree, or MISS if the permit can serve no more."""
        permit = self.permit
        words = self.board.words
        mark = next(self._marks)
        if words[permit.slot] != permit.mark or mark >= permit.mark + permits.RUN:
            return MISS
        # The hold comes before the last check, so that any later daemon is told of it.
        hold = RepeatHold(connection, self.reply.version_id, mark)
        try:
            prepared = self._prepared
            if not (prepared and prepared[0] == viewing):
                prepared = self._prepare(viewing)
            attachment = self._attach(hold, mark, prepared[1])
        except (OSError, ShmTensorError):  # an ordinary get says what is wrong, if it still is
            return MISS
        self.used = time.monotonic()
        self.board.uses[permit.slot] = self.used
        # A killed daemon has cleared no word, and the channel's thread may not have run since.
        if words[permit.slot] != permit.mark or channel.has_hung_up():
            return MISS
        try:
            return prepared[2].build(attachment)
        except Exception:
            clear_all_of(hold)
            raise

    def _attach(self, hold: Hold, mark: int, mode: Mode) -> Attachment:
        """Open, mark and map each segment."""
        attachment = Attachment(hold, mode)
        for index, size in enumerate(self.reply.sizes):
            fd = os.open(self.paths[index], _OPEN)
            try:
                # In another PID namespace the daemon's pid may be a reader's, such as ours, which
                # had the segment under that fd's number only for a moment.
                found = os.fstat(fd)
                is_other = not os.path.samestat(found, self.files[index])
                is_unwatched = self.permit.paths[index] is None  # as a file on disk is
                is_cut = is_unwatched and found.st_size != size
                if is_other or is_cut or not locks.try_lock(fd, mark, shared=True):
                    raise ShmTensorError("the segment's file has changed")
                mapping = MappedSegment.of(fd, size, mode)
            finally:
                os.close(fd)
            mapping.set_hold(hold, index)
            attachment.mappings[index] = mapping
            attachment.buffers[index] = np.asarray(mapping)
        return attachment

    def _prepare(self, viewing: Viewing) -> tuple[Viewing, Mode, Blueprint]:
        viewing.check()
        mode = trees.host_mode(viewing.mode, self.reply)
        prepared = (viewing, mode, trees.prepare(self.reply.manifest, viewing))
        self._prepared = prepared
        return prepared


_remembered: dict[_Key, Remembered] = {}
_boards: weakref.WeakKeyDictionary[Channel, Board] = weakref.WeakKeyDictionary()


def get(connection: Connection, command: Get, viewing: Viewing) -> Any:
    """The tree, if a permit serves. If not, MISS, and the command may now ask for a permit."""
    forks.notice()
    channel = connection.channel
    owner = command.owner
    if viewing.pin or len(connection.ledger.repeated) >= permits.MOST_REPEATS:
        return MISS
    if channel is None or channel.closed or not (owner is None or type(owner) in (str, int)):
        return MISS
    key = (weakref.ref(channel), command.name, owner)
    found = _remembered.get(key)
    if found:
        if not _selects(command, found.permit.version):
            return MISS
        tree = found.get(connection, channel, viewing)
        if tree is not MISS:
            return tree
        _remembered.pop(key, None)
    if len(_remembered) < _MOST_REMEMBERED:
        command.wants_permit = True
        command.needs_board = channel not in _boards
    return MISS


def _selects(command: Get, number: int) -> bool:
    """False also for a bad argument, which is for the daemon to refuse."""
    exact = command.version
    least = command.min_version
    if not (exact is None or (type(exact) is int and exact == number)):
        return False
    return least is None or (type(least) is int and 0 <= least <= number)


def remember(channel: Channel | None, command: Get, grant: Grant) -> None:
    """Take the permit from a reply, and any new board from among its handles.

    `channel` is the one that was open before the request. If this fails, the next get just asks.
    """
    hold, reply, handles = grant
    permit = reply.permit
    if not permit:
        return
    new = handles.pop() if len(handles) > len(reply.sizes) else None
    if channel is None or channel.closed or channel is not hold.connection.channel:
        return
    with contextlib.suppress(OSError, OutOfSpaceError):  # it is at some limit
        if new:
            _boards[channel] = Board(new.fd)
        board = _boards.get(channel)
        if not board:
            return
        found = Remembered(board, permit, reply)
        if not found.is_valid():
            # If two threads have each asked for a board, ours may not be the daemon's.
            if not any(board.words):
                _boards.pop(channel, None)
            return
        for path, handle, size in zip(permit.paths, handles, reply.sizes, strict=True):
            _add_path(found, path, handle, size)
        if _has_room_for(found):
            key = (weakref.ref(channel), command.name, command.owner)
            _remembered[key] = found
            _chore.start()


def _add_path(found: Remembered, path: str | None, handle: Handle, size: int) -> None:
    """Another user or a container cannot follow the daemon's path, or finds another file there."""
    try:
        path = path or os.readlink(f"/proc/self/fd/{handle.fd}")
        is_same = _leads_to(path, handle)
    except OSError:
        is_same = False
    if not (path and is_same):
        own = openings.reopen_alike(handle.fd)  # the opening that we were sent has a mark
        path = f"/proc/self/fd/{own.fd}"
        found.handles.append(own)
        found.nbytes += size
    found.paths.append(path)
    found.files.append(os.fstat(handle.fd))


def _leads_to(path: str, handle: Handle) -> bool:
    return os.path.samestat(os.stat(path), os.fstat(handle.fd))


def _has_room_for(new: Remembered) -> bool:
    if not new.handles and new.nbytes <= _SMALL:
        return True
    everything = [new, *_remembered.copy().values()]
    if new.handles:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        is_short_of_fds = new.handles[-1].fd > limit // 2  # the kernel gives the lowest free one
        if is_short_of_fds or sum(len(each.handles) for each in everything) > _MOST_FDS:
            return False
    return sum([each.nbytes for each in everything]) <= _MOST_BYTES


def _round() -> None:
    unpatched.sleep(_ROUND)
    with forks.lock:  # a child would never drop what this thread refers to
        _forget_unused()


def _forget_unused() -> None:
    long_ago = time.monotonic() - _UNUSED_SECONDS
    for key, each in _remembered.copy().items():
        if each.used < long_ago or not each.is_valid():
            _remembered.pop(key, None)


_chore = Chore(_remembered, _round)
forks.in_child(_boards.clear)
