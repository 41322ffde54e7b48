"""A follower's means to publish a deployed version again, once a full stop has ended it."""

import mmap

from shmtensor._entries.draft import Draft
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.plan import Copy
from shmtensor._wire.commands import Begin, Republish
from shmtensor._wire.replies import Deploy, Verdict

_TURN = 1.0  # seconds to wait for another follower's copy, before the next attempt


class Original:
    """A deployed version as it was published.

    The follower's own tensors would not do: it may have written to them, or taken only some `keys`.
    So each segment is mapped once more, read-only, which takes no memory and no fd.
    """

    def __init__(self, grant: Grant, deploy: Deploy) -> None:
        self.deploy = deploy
        self._hold = grant.hold  # so that the memory counts for as long as it is mapped
        self._manifest = grant.reply.manifest
        self._segments: list[MappedSegment] = []
        if not deploy.writable:
            for handle, size in zip(grant.handles, grant.reply.sizes, strict=True):
                self._segments.append(MappedSegment(size))
                self._segments[-1].map(handle.fd, "read_only")

    def close(self) -> None:
        """Let go now, even if a traceback keeps this object."""
        self._segments = []

    def republish(self, connection: Connection, command: Republish) -> Verdict:
        """Publish the version again, unless the daemon's verdict is that there is no need."""
        with Draft(connection, Begin(command.name)) as draft:
            verdict = connection.call(command, hold=draft.hold, wait=_TURN, patience=0).reply
            if verdict.outcome == "begun":
                draft.commit(self._copy_into(draft))
            return verdict

    def _copy_into(self, draft: Draft) -> Manifest:
        """Copy the part of each segment that the version uses. A batch's has other entries too."""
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
            aligned = offset - offset % mmap.PAGESIZE
            starts[segment] = min(starts.get(segment, aligned), aligned)
            stops[segment] = max(stops.get(segment, 0), offset + size)
        writers = draft.allocate([stops[segment] - starts[segment] for segment in starts])
        for segment, writer in zip(starts, writers, strict=True):
            writer.fill([Copy(0, self._segments[segment].address + starts[segment], writer.size)])
            writer.seal()
        places = {segment: index for index, segment in enumerate(starts)}
        manifest.storage_segments = [places[segment] for segment, _, _ in storages]
        manifest.storage_offsets = [offset - starts[segment] for segment, offset, _ in storages]
        return manifest
