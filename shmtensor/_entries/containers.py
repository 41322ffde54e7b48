"""Opening a queue, a stream or a cache: an entry that its users change without the daemon."""

from shmtensor._entries.draft import Draft
from shmtensor._entries.publish import get_or_build
from shmtensor._entries.terms import Metadata, terms_of
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._tree.manifest import Manifest
from shmtensor._wire import commands
from shmtensor._wire.entry import Kind


def open_container(
    connection: Connection,
    name: str | None,
    kind: Kind,
    max_bytes: int = 0,
    evicts: bool = False,
    fingerprint: object = None,
    metadata: Metadata | None = None,
    idle_ttl: float | None = None,
    evictable: bool = False,
) -> Grant:
    """Lease the one with this name, which is made if there is none. The options are a cache's."""
    terms = terms_of(name, metadata, "file_descriptor", may_be_unnamed=True)
    terms.kind = kind
    terms.idle_ttl = idle_ttl
    terms.evictable = evictable
    terms.writable = True

    def build(draft: Draft) -> None:
        connection.call(commands.Equip(draft.hold.id, max_bytes, evicts))
        draft.commit(Manifest(("value", None)), stay_leased=True)

    if name is not None:
        return get_or_build(connection, terms, build, fingerprint, wait=connection.settings.timeout)
    with Draft(connection, terms).begin(writable=True) as draft:
        build(draft)
    return draft.lease()
