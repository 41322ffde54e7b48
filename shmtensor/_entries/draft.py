"""A version being published: begin, allocate, fill, seal, then commit or abort."""

import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, cast

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._segments import backends
from shmtensor._segments.backends import LeasedSegment, SegmentWriter
from shmtensor._segments.host import HostWriter
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Hold, Ticket
from shmtensor._tree.devices import HOST, is_gpu
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.nodes import Flat
from shmtensor._tree.plan import Plan, Plans
from shmtensor._wire import commands
from shmtensor._wire.entry import Entry
from shmtensor.errors import DeviceError, OutOfSpaceError, VersionConflictError

# Each of these is called after every commit, with the daemon's address and the entry's name.
commit_listeners: list[Callable[[Path, str | None], None]] = []


class Draft:
    """A context manager: leaving it without a commit aborts the version.

    The publisher holds a lease on its pending version, so the publisher's death aborts it too.
    """

    def __init__(self, connection: Connection, terms: commands.Begin, version_id: str = "") -> None:
        self._connection = connection
        self.terms = terms
        self._writers: list[SegmentWriter] = []
        self._committed = False
        self.stamps = b""  # of the files that it was built from
        self.has_conflict = False  # whether another version has come in the way of its commit
        self.hold = Hold(connection, lease_id=version_id)
        self.hold.version_id = self.hold.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        for writer in self._writers:
            writer.close()
        # If the user still has a tensor on a GPU, the lease must last until that tensor dies.
        if not self._committed and not any(writer.is_open for writer in self._writers):
            self.hold.end()
        if isinstance(error, OutOfSpaceError) and self.terms.name:
            error.args = (f"cannot publish {self.terms.name!r}: {error}",)

    # The three ways to begin

    def begin(self, *, writable: bool = False) -> Self:
        """Begin at once, whoever else is publishing this name."""
        self.terms.writable = writable
        self._connection.call(self.terms, hold=self.hold)
        return self

    def begin_unless_current(
        self, command: commands.GetOrBegin, wait: float | None
    ) -> Grant | None:
        """Lease a version that fits the command. Else begin, and return None.

        Only one caller at a time may begin this way. The others wait, for up to `wait` seconds.
        """
        reply, handles = self._connection.call(command, hold=self.hold, wait=wait)
        grant = Grant(self.hold, reply, handles)
        if grant.reply.version_id == self.hold.id:  # the daemon has made an earlier one current
            self._tell_listeners(self.terms.name)
        return grant if grant.reply.manifest else None

    def begin_revision(self, wait: float | None) -> Ticket:
        """Begin on the terms of the current version, and return a ticket for that version.

        Only one caller at a time may begin this way. The others wait, for up to `wait` seconds.
        """
        terms = self.terms
        assert terms.name
        command = commands.Revise(terms.name, terms.owner, terms.metadata, terms.if_version)
        revision = self._connection.call(command, hold=self.hold, wait=wait).reply
        return Ticket(self._connection, revision.base)

    # Segments

    def allocate(self, sizes: Sequence[int]) -> list[HostWriter]:
        """Add new segments in host memory, reserving their quota."""
        return cast(list[HostWriter], self.allocate_on(HOST, sizes))

    def allocate_on(self, device: str, sizes: Sequence[int]) -> list[SegmentWriter]:
        """Add new segments on a device, and return a writer for each."""
        if not sizes:
            return []
        reply, handles = self._connection.call(commands.Allocate(self.hold.id, [*sizes], device))
        files = iter(handles)
        for size, kind in zip(sizes, reply.kinds, strict=True):
            new = LeasedSegment(self.hold, len(self._writers), size, device, next(files, None))
            writer = backends.of_kind(kind).writer(new)
            self._writers.append(writer)
            if isinstance(writer, HostWriter):
                writer.start_over = weakref.WeakMethod(self._start_over)
        return self._writers[-len(sizes) :]

    def _start_over(self, size: int) -> HostWriter:
        """Abort the version, and begin another on the same terms, with one segment."""
        self.hold.end()
        self.hold = Hold(self._connection)
        self.hold.version_id = self.hold.id
        (writer,) = self.begin().allocate([size])
        return writer

    def grow(self, last: HostWriter, size: int) -> None:
        """Enlarge the last segment, for a version whose size is learnt on the way."""
        self._connection.call(commands.Resize(self.hold.id, size))
        last.grow(size)

    def adopt(self, files: Sequence[Handle]) -> None:
        """Add shared memory that exists already."""
        if files:
            fds = [file.fd for file in files]
            self._connection.call(commands.Adopt(self.hold.id, len(fds)), fds=fds)

    def fill(self, plans: Mapping[str, Plan]) -> None:
        """Add a new segment for each plan, and carry the plan out."""
        for device, plan in plans.items():
            try:
                (writer,) = self.allocate_on(device, [plan.size])
                writer.write(plan)
            except BaseException as error:
                if is_gpu(device):  # or whoever keeps the traceback would keep the GPU's memory
                    traceback.clear_frames(error.__traceback__)
                raise
            if device == HOST:  # a batch may have more segments than this process may have fds
                writer.close()
            if plan.deferred:  # a cast runs on torch's threads, and the caller may fork from C next
                libc.end_openmp_threads()

    def require_host(self, what: str) -> None:
        if is_gpu(self.terms.device):
            raise DeviceError(f"{what} is for host memory; publish to a GPU with put()")

    # Finishing

    def write(self, flat: Flat, *, stay_leased: bool = False) -> Entry:
        """Pack a tree into one segment per device, and commit it."""
        plans = Plans(flat, self.terms.device)
        self.fill(plans)
        return self.commit(plans.manifest, stay_leased=stay_leased)

    def commit(
        self,
        manifest: Manifest,
        *,
        stay_leased: bool = False,
        base: str | None = None,
        reused: list[int] | None = None,
    ) -> Entry:
        """Make the version current. With `stay_leased`, `hold` goes on as an ordinary lease on it.

        The version also gets the segments numbered `reused` of the version whose id is `base`. In
        the manifest, they come after its own.
        """
        command = commands.Commit(self.hold.id, manifest.encode(), stay_leased, base, reused)
        command.stamps = self.stamps
        try:
            entry = self._connection.call(command).reply.entry
        except VersionConflictError:
            self.has_conflict = True
            raise
        self._committed = True
        self._tell_listeners(self.terms.name)
        if not stay_leased:
            self.hold.end()
        return entry.unpacked()

    def commit_many(
        self, manifests: list[bytes], members: list[commands.BatchMember]
    ) -> list[Entry]:
        """Publish other versions in this one's segments. This one then ends."""
        command = commands.CommitMany(self.hold.id, manifests, members)
        reply = self._connection.call(command).reply
        for member in members:
            self._tell_listeners(member.name)
        return [
            reply.entries[index].unpacked(name=member.name, version=number)
            for member, index, number in zip(members, reply.indexes, reply.numbers, strict=True)
        ]

    def _tell_listeners(self, name: str | None) -> None:
        for listener in commit_listeners:
            listener(self._connection.settings.path, name)

    def lease(self) -> Grant:
        """After a commit with `stay_leased`: a lease on that version, even if it is replaced."""
        try:
            return Ticket(self._connection, self.hold.id).claim()
        finally:
            self.hold.end()
