"""The file that holds the records of one `put_many`. `docs/protocol.md` describes its format.

One file makes the batch all or nothing, and is far quicker to write than a file for each version.
It begins with a byte for each version's state, which is overwritten in place.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from shmtensor._os.handles import Handle
from shmtensor._wire import codec
from shmtensor._wire.address import inside
from shmtensor._wire.entry import State
from shmtensord.recovery import records
from shmtensord.recovery.records import LETTERS, STATES, Saved
from shmtensord.state.model import Record


@dataclass(eq=False)
class _BatchFile:
    folder: Handle
    name: str
    states: bytearray  # a letter for each record in it, with those of versions that are gone
    members: dict[str, tuple[int, Saved]]  # by version id, each with its place in the file


class Batches:
    """The batch files that exist. `in` tells whether a version's record is in one."""

    SUFFIX = ".batch"

    def __init__(self, *, durable: bool = False) -> None:
        self._durable = durable
        self._unsynced: set[_BatchFile] = set()
        self._file_of: dict[str, _BatchFile] = {}  # by version id

    def __contains__(self, version_id: str) -> bool:
        return version_id in self._file_of

    def write(
        self,
        folder: Handle,
        batch: Sequence[Saved],
        name: str | None = None,
        before_rename: Callable[[], None] | None = None,
    ) -> None:
        """Write a new file, or with a `name`, replace that one."""
        name = name or records.stem_of(batch[0].record) + self.SUFFIX
        states = b"".join([LETTERS[saved.state] for saved in batch])
        data = states + b"\n" + records.checksummed(batch)
        records.write_whole(folder, name, data, durable=self._durable, before_rename=before_rename)
        self._note(folder, name, states, dict(enumerate(batch)))

    def write_pair(
        self, runtime: Handle, on_gpus: Sequence[Saved], shm: Handle, in_files: Sequence[Saved]
    ) -> None:
        """A batch of both kinds has a file of one name in each of two folders.

        Both are whole before either gets that name. So once the one in `shm` has it,
        `finish_pairs` can do the rest after a crash.
        """
        name = records.stem_of(in_files[0].record) + self.SUFFIX
        self.write(runtime, on_gpus, name, lambda: self.write(shm, in_files, name))

    def finish_pairs(self, runtime: Handle, shm: Handle) -> None:
        """Call this before the runtime folder's half-written files are removed."""
        there = set(os.listdir(inside(runtime, ".")))
        for name in os.listdir(inside(shm, ".")):
            if name.endswith(self.SUFFIX) and name not in there:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(inside(runtime, records.partial_name(name)), inside(runtime, name))

    def read(self, folder: Handle, name: str) -> list[Saved]:
        """Raises ValueError if the file is damaged."""
        with open(inside(folder, name), "rb") as file:
            states, _, data = file.read().partition(b"\n")
        batch = codec.decode(records.body_of(data), list[Saved])
        living = {}
        if not set(states) <= STATES.keys():
            raise ValueError("it gives a state that does not exist")
        for place, (letter, saved) in enumerate(zip(states, batch, strict=True)):
            state = STATES[letter]
            if state:
                records.check(saved.record)
                living[place] = saved if state == saved.state else replace(saved, state=state)
        self._note(folder, name, states, living)
        return list(living.values())

    def set_states(self, changes: Iterable[tuple[Record, State | None]]) -> None:
        """None is for a version that is gone. Each file is written once, for all its changes."""
        places: dict[_BatchFile, list[int]] = {}
        for record, state in changes:
            file = self._file_of[record.id]
            place, saved = file.members[record.id]
            if state:
                file.members[record.id] = (place, replace(saved, state=state))
            else:
                del file.members[record.id]
                del self._file_of[record.id]
            file.states[place] = LETTERS[state][0]
            places.setdefault(file, []).append(place)
        for file, changed in places.items():
            self._write_states(file, changed)

    def _write_states(self, file: _BatchFile, places: list[int]) -> None:
        if not file.members:
            records.remove_file(file.folder, file.name)
            return
        with (
            contextlib.suppress(FileNotFoundError),
            Handle(os.open(file.name, os.O_WRONLY, dir_fd=file.folder.fd)) as handle,
        ):
            os.pwrite(handle.fd, file.states[min(places) : max(places) + 1], min(places))
        if self._durable:
            self._unsynced.add(file)
        # Shrink it as it passes a quarter, or one survivor would keep a large file.
        if len(file.members) <= len(file.states) // 4 < len(file.members) + len(places):
            with contextlib.suppress(OSError):  # the file is still right, if the folder is full
                self.write(file.folder, [saved for _, saved in file.members.values()], file.name)

    def sync(self) -> None:
        """Make the states durable that `set_states` has overwritten."""
        while self._unsynced:
            file = self._unsynced.pop()
            with contextlib.suppress(FileNotFoundError):
                records.sync(inside(file.folder, file.name))

    def remove_all(self, batch: Sequence[Record]) -> None:
        """In one step, for a batch that is refused after it was written."""
        files = {self._file_of.pop(each.id) for each in batch if each.id in self._file_of}
        for file in files:
            records.remove_file(file.folder, file.name)

    def _note(self, folder: Handle, name: str, states: bytes, living: dict[int, Saved]) -> None:
        members = {saved.record.id: (place, saved) for place, saved in living.items()}
        file = _BatchFile(folder, name, bytearray(states), members)
        self._file_of |= dict.fromkeys(members, file)
