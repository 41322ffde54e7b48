"""The file that holds the small records of the runtime folder, each in a *slot* of its own.

Making a file and removing it take many system calls. Filling a slot and emptying it take one write
each. No slot crosses a page, so a crash cannot leave one half written.
An empty slot is used again, so the file needs no compacting and has no end that could be torn.
`docs/protocol.md` describes its format.
"""

import contextlib
import errno
import functools
import os
import struct

from msgspec.structs import replace

from shmtensor._os import holes
from shmtensor._os.handles import Handle
from shmtensor._wire import codec
from shmtensor._wire.entry import State
from shmtensord.recovery import records
from shmtensord.recovery.records import LETTERS, STATES, Saved
from shmtensord.state.model import Record

NAME = "slots"
SLOT_BYTES = 4096
_HEAD = struct.Struct("<cH")  # the letter of the version's state, and the length of its record
_EMPTY = (b"\0", LETTERS[None])


class Slots:
    """`in` tells whether a version's record is in a slot.

    The slot that was emptied last keeps its page, for the next record. The others give theirs back.
    """

    def __init__(self, folder: Handle) -> None:
        self._folder = folder
        self._offset_of: dict[str, int] = {}  # by version id
        self._empty: list[int] = []  # their offsets; the last is filled first
        self._spare: int | None = None  # the empty slot that still has its page
        self._end = 0

    @functools.cached_property
    def _file(self) -> Handle:
        """It is made for the first record, so that a daemon can start in a full folder."""
        return Handle(os.open(NAME, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self._folder.fd))

    def __contains__(self, version_id: str) -> bool:
        return version_id in self._offset_of

    # At start

    def find_filled(self) -> list[int]:
        """The offsets of the slots to `read`. Call it once, before any other method."""
        with contextlib.suppress(FileNotFoundError):
            size = os.stat(NAME, dir_fd=self._folder.fd).st_size
            self._end = size + -size % SLOT_BYTES
        filled: list[int] = []
        for offset in reversed(range(0, self._end, SLOT_BYTES)):
            is_empty = os.pread(self._file.fd, 1, offset) in _EMPTY
            (self._empty if is_empty else filled).append(offset)
        return filled

    def read(self, offset: int) -> Saved:
        """Raises ValueError if the slot is damaged."""
        data = os.pread(self._file.fd, SLOT_BYTES, offset).ljust(_HEAD.size)
        letter, length = _HEAD.unpack_from(data)
        saved = codec.decode(records.body_of(data[_HEAD.size :][:length]), Saved)
        state = STATES.get(letter[0])
        if not state:
            raise ValueError("it gives a state that does not exist")
        records.check(saved.record)
        return replace(saved, state=state)

    def note(self, record: Record, offset: int) -> None:
        """Call this for a record that was read, unless its slot is cleared instead."""
        self._offset_of[record.id] = offset

    # While serving

    def write(self, saved: Saved) -> bool:
        """Put a new version's record in a slot. False if it is too large for one."""
        if len(saved.record.manifest) > SLOT_BYTES:  # so that a long one is not encoded twice
            return False
        packed = records.checksummed(saved)
        if _HEAD.size + len(packed) > SLOT_BYTES:
            return False
        if not self._empty:
            self._empty.append(self._end)
            self._end += SLOT_BYTES
        offset = self._empty[-1]
        data = _HEAD.pack(LETTERS[saved.state], len(packed)) + packed
        if os.pwrite(self._file.fd, data, offset) < len(data):
            os.pwrite(self._file.fd, LETTERS[None], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._offset_of[saved.record.id] = self._empty.pop()
        self._spare = None
        return True

    def set_state(self, record: Record, state: State | None) -> None:
        """None is for a version that is gone."""
        if state:
            os.pwrite(self._file.fd, LETTERS[state], self._offset_of[record.id])
        else:
            self.clear(self._offset_of.pop(record.id))

    def clear(self, offset: int) -> None:
        os.pwrite(self._file.fd, LETTERS[None], offset)
        if self._spare is not None:
            with contextlib.suppress(OSError):  # not every file system can make holes
                holes.punch(self._file.fd, self._spare, SLOT_BYTES)
        self._empty.append(offset)
        self._spare = offset

    def remove(self) -> None:
        records.remove_file(self._folder, NAME)
