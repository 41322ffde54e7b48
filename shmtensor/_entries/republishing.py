"""A follower's means to publish a deployed version again, once a full stop has ended it."""

import mmap
import os

from shmtensor._entries.draft import Draft
from shmtensor._os.handles import Handle
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Hold
from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.plan import Copy
from shmtensor._wire.commands import Allocate, Begin, Provide, Republish
from shmtensor._wire.replies import Deploy, Verdict
from shmtensor.errors import DeviceError

_TURN = 1.0  # seconds to wait for another follower's copy, before the next attempt


class Original:
    """A deployed version as it was published.

    The follower's own tensors would not do: it may have written to them, or taken only some `keys`.
    So each host segment is mapped once more, read-only, which takes no memory and no fd. Of one on
    a GPU the fd is kept, and given to the next daemon, since a GPU may have no room for a copy.
    """

    def __init__(self, grant: Grant, deploy: Deploy) -> None:
        self.deploy = deploy
        self._hold = grant.hold  # so that the memory counts for as long as it is mapped
        self._manifest = grant.reply.manifest
        self._sizes = grant.reply.sizes
        self._devices = grant.reply.devices
        self._on_host: dict[int, MappedSegment] = {}
        self._on_gpus: dict[int, Handle] = {}
        if deploy.writable:
            return
        for segment, handle in enumerate(grant.handles):
            if self._devices[segment] == HOST:
                self._on_host[segment] = MappedSegment(self._sizes[segment])
                self._on_host[segment].map(handle.fd, "read_only")
            else:
                self._on_gpus[segment] = Handle(os.dup(handle.fd))
                forks.close_in_child(self._on_gpus[segment])

    def close(self) -> None:
        """Let go now, even if a traceback keeps this object."""
        self._on_host = {}
        self._on_gpus = {}

    def republish(self, connection: Connection, command: Republish) -> Verdict:
        """Publish the version again, unless the daemon's verdict is that there is no need."""
        with Draft(connection, Begin(command.name)) as draft:
            verdict = connection.call(command, hold=draft.hold, wait=_TURN, patience=0).reply
            if verdict.outcome == "begun":
                draft.commit(self._copy_into(draft))
            return verdict

    def _copy_into(self, draft: Draft) -> Manifest:
        """Of a host segment, copy only what the version uses. A batch's has other entries too."""
        manifest = Manifest.decode(self._manifest)
        storages = list(
            zip(
                manifest.storage_segments,
                manifest.storage_offsets,
                manifest.storage_sizes,
                strict=True,
            )
        )
        starts: dict[int, int] = {}
        stops: dict[int, int] = {}
        for segment, offset, size in storages:
            if segment in self._on_gpus:
                continue
            aligned = offset - offset % mmap.PAGESIZE
            starts[segment] = min(starts.get(segment, aligned), aligned)
            stops[segment] = max(stops.get(segment, 0), offset + size)
        writers = draft.allocate([stops[segment] - starts[segment] for segment in starts])
        for segment, writer in zip(starts, writers, strict=True):
            writer.fill([Copy(0, self._on_host[segment].address + starts[segment], writer.size)])
            writer.seal()
        for segment in self._on_gpus:
            self._provide(draft.hold, segment, number=len(starts))
            starts[segment] = 0
        places = {segment: index for index, segment in enumerate(starts)}
        manifest.storage_segments = [places[segment] for segment, _, _ in storages]
        manifest.storage_offsets = [offset - starts[segment] for segment, offset, _ in storages]
        return manifest

    def _provide(self, draft: Hold, segment: int, number: int) -> None:
        """Make a segment's own memory on a GPU the draft's next segment, which has this number."""
        file = self._on_gpus[segment]
        if file.fd < 0:
            raise DeviceError(
                "the deploy was lost in a full stop of the daemon, and a forked child does not "
                "inherit its memory on the GPU; publish it again"
            )
        size = self._sizes[segment]
        draft.connection.call(Allocate(draft.id, [size], self._devices[segment]))
        draft.connection.call(Provide(draft.id, number, size), fds=[file.fd])
