"""Drafts for which callers take turns: `get_or_begin` and `revise`.

A name has at most one *builder*. Others wait until its draft is committed or aborted, and then look
again, since what it has published may be just what they want.
"""

import time
from typing import get_args

from shmtensor._tree.manifest import Summary
from shmtensor._wire import commands, metadata
from shmtensor._wire.limits import GpuStrategy, check_name
from shmtensor._wire.replies import Reply, Revision
from shmtensor.errors import (
    AccessDeniedError,
    InvalidRequestError,
    NotFoundError,
    ShmTensorError,
)
from shmtensord.net.context import Context
from shmtensord.net.handlers import publish, republish
from shmtensord.net.handlers.publish import abort_draft, begin_draft, commit_one
from shmtensord.net.handlers.read import grant
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Change, Steps, with_room
from shmtensord.state import access
from shmtensord.state.model import Key, Record, Terms, Version, changed, require_kind
from shmtensord.state.origins import mark, origin_of
from shmtensord.state.store import Store


def begin(context: Context, request: Incoming, command: commands.Begin) -> Steps[Reply]:
    """This takes no turn. But a clone brings its source's fingerprint into the name's history."""
    reply = yield from publish.begin(context, request, command)
    if command.name and command.fingerprint is not None and not command.is_derived:
        key = Key(request.owner(command), command.name)
        context.followers.lineage.note(key, command.fingerprint)
    return reply


def get_or_begin(context: Context, request: Incoming, command: commands.GetOrBegin) -> Steps[Reply]:
    command.origin = "built"
    terms = request.terms(command, context.default_strategy)
    return with_room(context.store, lambda: _get_or_begin(context, request, command, terms))


def _get_or_begin(
    context: Context, request: Incoming, command: commands.GetOrBegin, terms: Terms
) -> Steps[Reply]:
    store = context.store
    key = Key(request.owner(command), check_name(command.name))
    while True:
        version = _that_serves(context, request, key, command)
        if version and not context.is_intact(version):
            continue  # its file is damaged, and it has just been dropped
        if version is None:
            _require_may_build(context, request, key, command.min_version or 0)
            if key in store.builders:
                yield _for_builder(context, key)
                continue
            is_new = _has_new_fingerprint(store, key, command)
            if not is_new and republish.awaits_followers(context, key):
                yield A_MOMENT
                continue
            _note_fingerprint(context, key, command, is_new)
            version = _built_before(context, request, key, terms, command.stale)
            if version is None or version.record.id == command.approved:
                earlier = version.record if version else None
                command.metadata = earlier.terms.metadata if earlier else terms.metadata
                begin_draft(context, request, command, as_builder=True)
                if earlier:
                    version = yield from _publish_again(context, request, earlier)
                if version is None:
                    return Reply()  # the caller builds it
        access.require_reader(request.peer, version.record)
        if not request.side.is_congested():
            reply = grant(context, request, version, describe=command.describe)
            reply.stamps = version.record.terms.stamps
            return reply
        yield A_MOMENT


def _that_serves(
    context: Context, request: Incoming, key: Key, command: commands.GetOrBegin
) -> Version | None:
    """The version that the caller gets with no build, if there is one."""
    store = context.store
    current = store.current.get(key)
    if current is None or current.record.terms.kind != command.kind:
        return None
    if origin_of(current.record.terms) == "deployed":
        if _has_new_fingerprint(store, key, command):
            return None
        access.require_reader(request.peer, current.record)
        _require_usable(current.record, command)
        return current
    candidates = store.caches(key) or [current]
    return next((each for each in candidates if _fits(each.record, command)), None)


def _has_new_fingerprint(store: Store, key: Key, command: commands.GetOrBegin) -> bool:
    """Whether the caller gives an explicit fingerprint that the name has never had."""
    if command.fingerprint is None or command.is_derived:
        return False
    spellings = [command.fingerprint, *command.aliases]
    return not any(mark(key, spelling) in store.numbers for spelling in spellings)


def _note_fingerprint(
    context: Context, key: Key, command: commands.GetOrBegin, is_new: bool
) -> None:
    if command.fingerprint is not None and not command.is_derived and command.kind == "tree":
        spellings = (command.fingerprint, *command.aliases) if is_new else ()
        context.followers.lineage.note(key, command.fingerprint, spellings)


def _require_usable(deployed: Record, command: commands.GetOrBegin) -> None:
    """Where a built version would be built again, a deployed one is an error."""
    if not _is_on(deployed, command.device):
        devices = ", ".join(sorted({segment.device for segment in deployed.segments}))
        raise InvalidRequestError(
            f"{command.name!r} was deployed on {devices}, and a build does not undo a deploy; "
            f"omit device=, or deploy it again with device={command.device!r}"
        )
    if deployed.number < (command.min_version or 0):
        raise InvalidRequestError(
            f"{command.name!r} was deployed as version {deployed.number}, "
            f"short of min_version={command.min_version}; wait for that with get()"
        )


def _fits(built: Record, command: commands.GetOrBegin) -> bool:
    return (
        command.fingerprint in (None, built.terms.fingerprint)
        and built.id not in command.stale
        and _is_on(built, command.device)
        and (command.strategy != "disk" or built.terms.strategy == command.strategy)
        and _has_kind(built, command.strategy)
        and built.number >= (command.min_version or 0)
    )


def _has_kind(record: Record, strategy: str | None) -> bool:
    """False if a caller names one kind of GPU memory, and the version lies in the other."""
    return strategy not in get_args(GpuStrategy) or record.gpu_strategy in (None, strategy)


def _is_on(record: Record, device: str | None) -> bool:
    return all(device in (None, segment.device) for segment in record.segments)


def _require_may_build(context: Context, request: Incoming, key: Key, min_number: int) -> None:
    try:
        access.require_owner(request.peer, key.owner, "build")
    except AccessDeniedError as error:
        raise AccessDeniedError(
            f"{error}, and {key.name!r} has no version that was built from what this call gives; "
            "to take whatever that user publishes, use get() or bind(), or pass None as build"
        ) from None
    number = context.store.next_number(key)
    if number < min_number:
        raise InvalidRequestError(
            f"building {key.name!r} would give version {number}, "
            f"short of min_version={min_number}; wait for that with get()"
        )


def _for_builder(context: Context, key: Key) -> Change:
    pid = context.store.builders[key].record.creator.pid
    return Change(key, NotFoundError(f"{key.name!r} is still being built, by pid {pid}"))


def _built_before(
    context: Context, request: Incoming, key: Key, terms: Terms, stale: list[str]
) -> Version | None:
    """A version that has been replaced, and that holds what a build on these terms would give.

    There is one when old and new workers start in turn, and each kind replaces the other's version.
    """
    if terms.fingerprint is None or terms.writable:
        return None
    for version in context.store.history.replaced(key, terms.fingerprint):
        old = version.record.terms
        # A deploy carries the fingerprint of what it was made from, but may hold other values.
        if origin_of(old) == "deployed" or version.record.id in stale:
            continue
        if not _has_kind(version.record, terms.gpu_strategy or "cuda_vmm"):
            continue
        if (old.strategy, old.readers, old.device) == (terms.strategy, terms.readers, terms.device):
            return version if access.may_read(request.peer, version.record) else None
    return None


def _publish_again(context: Context, request: Incoming, earlier: Record) -> Steps[Version | None]:
    """Commit the request's draft in the segments of an earlier version, with no build.

    If that version has gone meanwhile, as to make room for the draft, the draft stays pending.
    """
    if earlier.id not in context.store.versions:
        return None
    indexes = list(range(len(earlier.segments)))
    again = commands.Commit(
        request.id, earlier.absolute_manifest, base=earlier.id, segments=indexes
    )
    again.stamps = earlier.terms.stamps
    summary = Summary(earlier.nbytes, earlier.num_tensors)  # its manifest was checked before
    try:
        return (yield from commit_one(context, request, again, lambda *_: summary))
    except NotFoundError:
        return None
    except ShmTensorError:
        abort_draft(context, request, request.id)
        raise


def revise(context: Context, request: Incoming, command: commands.Revise) -> Steps[Revision]:
    return with_room(context.store, lambda: _revise(context, request, command))


def _revise(context: Context, request: Incoming, command: commands.Revise) -> Steps[Revision]:
    store = context.store
    key = request.key(command)
    new_metadata = command.metadata and metadata.check(command.metadata)
    access.require_owner(request.peer, key.owner, "update")
    while key in store.builders:
        yield _for_builder(context, key)
    base = store.find(key).record
    _require_revisable(request, base)
    terms = changed(
        base.terms,
        metadata=new_metadata or base.terms.metadata,
        if_version=base.number if command.if_version is None else command.if_version,
        owner=key.owner,
        keep=None,
        origin="deployed",
        stamps=b"",
        gpu_strategy=base.gpu_strategy or base.terms.gpu_strategy,
        # These weights exist nowhere else, so they never give way as a cached base would. Only
        # a lifetime that someone chose when deploying to the name still holds.
        idle_ttl=base.terms.idle_ttl if origin_of(base.terms) == "deployed" else None,
        evictable=False,
    )
    store.begin(request.peer, request.id, terms, time.monotonic(), as_builder=True)
    return Revision(base.id)


def _require_revisable(request: Incoming, base: Record) -> None:
    access.require_reader(request.peer, base)
    require_kind(base, "tree")
    if base.terms.writable:
        raise InvalidRequestError(
            f"{base.terms.name!r} was made by share(), so it has no snapshot to update; "
            "write to its tensors in place"
        )
