"""The one way by which versions are committed, for `commit`, `put` and `commit_many` alike.

1. *Check* the draft's segments, and finish its records. If that fails, nothing has changed, and
   the publisher may try again.
2. *Seal* the segments, and *write down* the records, so that they outlive a crash. If that fails,
   *roll back*: the versions are dropped, and their memory is freed.
3. Commit them in the store, which cannot fail.

No other request is served from the start of a check that passes to the end, except while
versions on disk are synced. Other commits to their names wait for that, so numbers stay in order.
"""

import time
from collections.abc import Callable, Hashable, Sequence

from shmtensor._os import headroom
from shmtensor._tree.devices import HOST
from shmtensor.errors import DaemonUnavailableError, OutOfSpaceError
from shmtensord.net.context import Context
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Change, Steps, until_done, with_room
from shmtensord.state import usage
from shmtensord.state.model import Key, Record, Segment, Version

# Takes the draft, checks its manifests, and returns what the store's `finish` or `finish_many` made
# of it. It is called again if the store has no room yet.
Finish = Callable[[Version], list[Version]]


def commit_draft(
    context: Context, request: Incoming, version_id: str, finish: Finish, names: Sequence[str] = ()
) -> Steps[list[Version]]:
    """Turn one of the sender's drafts into committed versions, and return those.

    `names` are those of the versions, if the draft becomes several.
    """
    store = context.store
    unfinished, versions = yield from with_room(
        store, lambda: _check(context, request, version_id, finish, names)
    )
    segments = unfinished.segments
    writable = unfinished.terms.writable
    try:
        for segment in segments:
            context.backends.of(segment).seal(segment, request.peer.uid, writable=writable)
        if versions[0].record.is_on_disk:
            yield from _write_to_disk(context, versions, segments)
        else:
            _write_down(context, [version.record for version in versions])
    except BaseException:  # also if the request is cancelled during a sync
        for version in versions:
            if store.versions.get(version.record.id) is version:
                store.abort(version, time.monotonic())
        raise

    for version in versions:
        context.remember_numbers(version.record)  # while what it replaces is still there
        store.commit(version)
        context.remember_fingerprint(version.record)
    return versions


def _check(
    context: Context, request: Incoming, version_id: str, finish: Finish, names: Sequence[str]
) -> Steps[tuple[Record, list[Version]]]:
    """Returns the draft's record as it was, and the versions that `finish` has made of it."""
    draft = context.store.draft(request.peer, version_id)
    while context.syncing:
        record = draft.record
        wanted = [record.key or record.id, *[Key(record.owner, name) for name in names]]
        busy = next((each for each in wanted if each in context.syncing), None)
        if not busy:
            break
        yield Change(busy)
        draft = context.store.draft(request.peer, version_id)
    record = draft.record
    for segment in record.segments:
        context.backends.of(segment).check(segment, writable=record.terms.writable)
    return record, finish(draft)


def _write_to_disk(
    context: Context, versions: Sequence[Version], own: Sequence[Segment]
) -> Steps[None]:
    """Return once a power cut would leave these versions, and they may still be committed."""
    store = context.store
    records = [version.record for version in versions]
    _require_memory(context, records)
    context.apply_changes()  # an aborted version with the same number must leave the disk first
    taken: set[Hashable] = {record.key or record.id for record in records}
    context.syncing |= taken
    try:
        yield from until_done(context.journal.shelf.save(records, own))
    finally:
        context.syncing -= taken
        store.changes.topics |= taken
    for version, record in zip(versions, records, strict=True):
        if store.versions.get(record.id) is not version or version.record is not record:
            raise DaemonUnavailableError("the version ended during its commit; publish it again")
        store.check_may_replace(record)  # its name may have been deleted meanwhile
    for record in records:
        if record.key:
            context.journal.numbers.catch_up(record.key, record.number)
    context.journal.shelf.confirm(records)


def _require_memory(context: Context, records: Sequence[Record]) -> None:
    """Plain values lie in the daemon's own memory, whose limits the publisher cannot see."""
    nbytes = sum(map(usage.record_bytes, records))
    short = headroom.shortage(nbytes) if nbytes else None
    if short and not context.evict(HOST, short.nbytes, records[0]):
        raise OutOfSpaceError(f"the daemon is short of memory: {short.message}")


def _write_down(context: Context, records: Sequence[Record]) -> None:
    """Make sure that these records can last, evicting what is in the way, or raise."""
    _require_memory(context, records)
    context.write_evicting(lambda: context.journal.save(records), records[0])
