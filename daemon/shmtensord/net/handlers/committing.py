"""The one way by which versions are committed, for `commit`, `put` and `commit_many` alike.

1. *Check* the draft's segments, and finish its records. If that fails, nothing has changed, and
   the publisher may try again.
2. *Seal* the segments, and *write down* the records, so that they outlive a crash. If that fails,
   *roll back*: the versions are dropped, and their memory is freed.
3. Commit them in the store, which cannot fail.

No other request is served from the start of a check that passes to the end.
"""

import time
from collections.abc import Callable, Sequence

from shmtensor._os import headroom
from shmtensor._tree.devices import HOST
from shmtensor.errors import OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Steps
from shmtensord.recovery.journal import FolderFullError
from shmtensord.state import usage
from shmtensord.state.model import Record, Version

# Takes the draft, checks its manifests, and returns what the store's `finish` or `finish_many` made
# of it. It is called again if the store has no room yet.
Finish = Callable[[Version], list[Version]]


def commit_draft(
    context: Context, request: Incoming, version_id: str, finish: Finish
) -> Steps[list[Version]]:
    """Turn one of the sender's drafts into committed versions, and return those."""
    store = context.store
    while True:
        draft = store.draft(request.peer, version_id)
        segments = draft.record.segments
        writable = draft.record.terms.writable
        for segment in segments:
            context.backends.of(segment).check(segment, writable=writable)
        try:
            versions = finish(draft)
            break
        except OutOfSpaceError:
            if not store.grace.shields_evictables:
                raise
            yield A_MOMENT

    try:
        for segment in segments:
            context.backends.of(segment).seal(segment, request.peer.uid, writable=writable)
        write_down(context, [version.record for version in versions])
    except Exception:
        for version in versions:
            store.abort(version, time.monotonic())
        raise

    for version in versions:
        store.commit(version)
        context.remember_fingerprint(version.record)
    return versions


def write_down(context: Context, records: Sequence[Record]) -> None:
    """Make sure that these records can last, evicting what is in the way, or raise."""
    # Plain values lie in the daemon's own memory, whose limits the publisher cannot see.
    nbytes = sum(map(usage.record_bytes, records))
    short = headroom.shortage(nbytes) if nbytes else None
    if short and not context.evict(HOST, short.nbytes, records[0]):
        raise OutOfSpaceError(f"the daemon is short of memory: {short.message}")
    while True:
        try:
            context.journal.save(records)
            return
        except FolderFullError as full:
            if not context.evict(full.resource, full.shortfall, records[0]):
                raise OutOfSpaceError(str(full)) from None
