"""Drafts for which callers take turns: `get_or_begin` and `revise`.

A name has at most one *builder*. Others wait until its draft is committed or aborted, and then look
again, since what it has published may be just what they want.
"""

import time

from shmtensor._tree.manifest import Summary
from shmtensor._wire import commands, metadata
from shmtensor._wire.limits import check_name
from shmtensor._wire.replies import Reply, Revision
from shmtensor.errors import InvalidRequestError, NotFoundError, OutOfSpaceError, ShmTensorError
from shmtensord.net.context import Context
from shmtensord.net.handlers.publish import abort_draft, begin_draft, commit_one
from shmtensord.net.handlers.read import grant
from shmtensord.net.request import Incoming
from shmtensord.net.waits import A_MOMENT, Change, Steps
from shmtensord.state import access
from shmtensord.state.model import Key, Record, Terms, Version, changed, require_kind


def get_or_begin(context: Context, request: Incoming, command: commands.GetOrBegin) -> Steps[Reply]:
    store = context.store
    key = Key(request.owner(command), check_name(command.name))
    terms = request.terms(command, context.default_strategy)
    min_number = command.min_version or 0
    asked_metadata = command.metadata
    while True:
        version = store.current.get(key)
        if not (version and _fits(version.record, terms, min_number)):
            _require_may_build(context, request, key, min_number)
            if key in store.builders:
                yield _for_builder(context, key)
                continue
            earlier = _built_before(context, request, key, terms)
            command.metadata = earlier.terms.metadata if earlier else asked_metadata
            try:
                begin_draft(context, request, command, as_builder=True)
            except OutOfSpaceError:
                if not store.grace.shields_evictables:
                    raise
                yield A_MOMENT
                continue
            version = (yield from _publish_again(context, request, earlier)) if earlier else None
            if version is None:
                return Reply()  # the caller builds it
        access.require_reader(request.peer, version.record)
        if not request.side.is_congested():
            return grant(context, request, version, describe=command.describe)
        yield A_MOMENT


def _fits(record: Record, terms: Terms, min_number: int) -> bool:
    return (
        record.terms.kind == terms.kind
        and terms.fingerprint in (None, record.terms.fingerprint)
        and all(terms.device in (None, segment.device) for segment in record.segments)
        and record.number >= min_number
    )


def _require_may_build(context: Context, request: Incoming, key: Key, min_number: int) -> None:
    access.require_owner(request.peer, key.owner, "build")
    number = context.store.next_number(key)
    if number < min_number:
        raise InvalidRequestError(
            f"building {key.name!r} would give version {number}, "
            f"short of min_version={min_number}; wait for that with get()"
        )


def _for_builder(context: Context, key: Key) -> Change:
    pid = context.store.builders[key].record.creator.pid
    return Change(key, NotFoundError(f"{key.name!r} is still being built, by pid {pid}"))


def _built_before(context: Context, request: Incoming, key: Key, terms: Terms) -> Record | None:
    """A version that has been replaced, and that holds what a build on these terms would give.

    There is one when old and new workers start in turn, and each kind replaces the other's version.
    """
    if terms.fingerprint is None or terms.writable:
        return None
    for version in context.store.history.replaced(key, terms.fingerprint):
        old = version.record.terms
        if (old.strategy, old.readers, old.device) == (terms.strategy, terms.readers, terms.device):
            return version.record if access.may_read(request.peer, version.record) else None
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
    summary = Summary(earlier.nbytes, earlier.num_tensors)  # its manifest was checked before
    try:
        return (yield from commit_one(context, request, again, lambda *_: summary))
    except NotFoundError:
        return None
    except ShmTensorError:
        abort_draft(context, request, request.id)
        raise


def revise(context: Context, request: Incoming, command: commands.Revise) -> Steps[Revision]:
    store = context.store
    key = request.key(command)
    new_metadata = command.metadata and metadata.check(command.metadata)
    access.require_owner(request.peer, key.owner, "update")
    while True:
        if key in store.builders:
            yield _for_builder(context, key)
            continue
        base = store.find(key).record
        _require_revisable(request, base)
        terms = changed(
            base.terms,
            metadata=new_metadata or base.terms.metadata,
            if_version=base.number if command.if_version is None else command.if_version,
            owner=key.owner,
            keep=None,
        )
        try:
            store.begin(request.peer, request.id, terms, time.monotonic(), as_builder=True)
            return Revision(base.id)
        except OutOfSpaceError:
            if not store.grace.shields_evictables:
                raise
            yield A_MOMENT


def _require_revisable(request: Incoming, base: Record) -> None:
    access.require_reader(request.peer, base)
    require_kind(base, "tree")
    if base.terms.writable:
        raise InvalidRequestError(
            f"{base.terms.name!r} was made by share(), so it has no snapshot to update; "
            "write to its tensors in place"
        )
