"""After a full stop, a follower publishes the deployed version that it still serves once more.

With each deployed version, a follower gets a `Deploy`: all that the daemon would forget. It also
gets the daemon's *epoch*, which changes at a full stop, and gives that with its later requests. So
it takes nothing from a new daemon before it has asked `republish`, where the first row that fits
decides:

    The name                                          The follower
    has been deleted, or has expired, since           gives its deploy up
    has a deploy that is as new, or newer             moves to that
    has a build with a fingerprint that is new to it  moves to that
    is being given one of those two                   waits, and the table is read again
    has anything else, or nothing                     publishes its deploy

Deploys are ordered by the monotonic time at which each was first published, since version numbers
begin again if the runtime folder is lost. No follower outlives the clock, which ends at a reboot.
"""

import contextlib
import struct
import time

from shmtensor._wire import commands
from shmtensor._wire.limits import DEFAULT_GRACE
from shmtensor._wire.replies import Deploy, Event, Verdict, VersionReply
from shmtensor.errors import (
    AccessDeniedError,
    InvalidRequestError,
    NotFoundError,
    ShmTensorError,
    VersionConflictError,
)
from shmtensord.net.context import Context
from shmtensord.net.handlers import read
from shmtensord.net.request import Incoming
from shmtensord.net.waits import Change, Steps, with_room
from shmtensord.state import access
from shmtensord.state.model import Key, Record, Terms, changed
from shmtensord.state.origins import lives_mark, mark, mark_of, origin_of

# A deploy has no files to stamp. One that is published again has its first time in their place.
_FIRST_TIME = struct.Struct("<d")
_FOLLOWERS_RETURN = DEFAULT_GRACE / 5  # seconds; they dial many times in each


def require_epoch(context: Context, epoch: str | None) -> None:
    if epoch is not None and epoch != context.journal.fd_store.epoch:
        raise VersionConflictError("the daemon has had a full stop")


def get(context: Context, request: Incoming, command: commands.Get) -> Steps[VersionReply]:
    steps = read.get(context, request, command)
    return _for_follower(context, command, steps) if command.follows else steps


def _for_follower(
    context: Context, command: commands.Get, steps: Steps[VersionReply]
) -> Steps[VersionReply]:
    require_epoch(context, command.epoch)
    reply = yield from steps
    reply.epoch = context.journal.fd_store.epoch
    record = context.store.versions[reply.version_id].record
    outlives_us = record.gpu_strategy != "cuda_ipc"  # else its follower is left nothing to serve
    if record.key and outlives_us and origin_of(record.terms) == "deployed":
        reply.deploy = _describe(context, record.key, record)
    return reply


def _describe(context: Context, key: Key, record: Record) -> Deploy:
    terms = record.terms
    context.add_mark(lives_mark(key))
    return Deploy(
        time=_first_published(record),
        life=context.store.numbers.last(lives_mark(key)),
        fingerprints=_fingerprints_of(context, key),
        strategy=terms.strategy,
        writable=terms.writable,
        metadata=terms.metadata,
        fingerprint=terms.fingerprint,
        is_derived=terms.is_derived,
        idle_ttl=terms.idle_ttl,
        evictable=terms.evictable,
        readers=terms.readers,
        keep=terms.keep,
    )


def _fingerprints_of(context: Context, key: Key) -> list[str]:
    """With that of a build under way, which counts as had even if a deploy overtakes it."""
    store = context.store
    lineage = context.followers.lineage
    present = []
    for version in store.named(key.name):
        fingerprint = version.record.terms.fingerprint
        if fingerprint is not None and version.record.key == key and mark_of(version.record):
            lineage.note(key, fingerprint)
            present.append(fingerprint)
    return [each for each in lineage.of(key) if each in present or mark(key, each) in store.numbers]


def _first_published(record: Record) -> float:
    published = record.published or 0
    if len(record.terms.stamps) != _FIRST_TIME.size:
        return published
    first: float = _FIRST_TIME.unpack(record.terms.stamps)[0]
    return min(first, published)  # a time from before a reboot may be any


def republish(context: Context, request: Incoming, command: commands.Republish) -> Steps[Verdict]:
    key = request.key(command)
    may_publish = request.peer.uid == key.owner or request.peer.admin
    if may_publish:
        _restore_history(context, key, command)
    return with_room(context.store, lambda: _judge(context, request, command, may_publish))


def _judge(
    context: Context, request: Incoming, command: commands.Republish, may_publish: bool
) -> Steps[Verdict]:
    store = context.store
    key = request.key(command)
    deploy = command.deploy
    epoch = context.journal.fd_store.epoch
    while True:
        if _has_ended(context, key, deploy):
            return Verdict(epoch, "ended")
        current = store.current.get(key)
        if current and _supersedes(context, key, current.record, deploy):
            return Verdict(epoch, "superseded")
        _require_possible(key, deploy, may_publish)
        rival = store.builders.get(key)
        if rival and (
            rival.record.terms.origin == "deployed" or _is_new(context, key, rival.record, deploy)
        ):
            pid = rival.record.creator.pid
            yield Change(key, NotFoundError(f"{key.name!r} is being published, by pid {pid}"))
            continue
        terms = _terms(context, request, key, deploy, current.record.number if current else 0)
        # This takes the turn from any other builder, whom our commit will overtake.
        store.begin(request.peer, request.id, terms, time.monotonic(), as_builder=True)
        return Verdict(epoch, "begun")


def _restore_history(context: Context, key: Key, command: commands.Republish) -> None:
    """Bring back what went with the runtime folder, whichever version the name ends up with."""
    for fingerprint in command.deploy.fingerprints:
        context.followers.lineage.note(key, fingerprint)
        context.add_mark(mark(key, fingerprint))
    context.raise_number(key, command.newest)


def _has_ended(context: Context, key: Key, deploy: Deploy) -> bool:
    numbers = context.store.numbers
    lives = lives_mark(key)
    if lives in numbers and numbers.last(lives) > deploy.life:
        return True
    return context.followers.lineage.ended_at(key) > deploy.time


def _supersedes(context: Context, key: Key, current: Record, deploy: Deploy) -> bool:
    if current.terms.kind != "tree":  # someone has given the name another use
        return True
    if origin_of(current.terms) == "deployed":
        return _first_published(current) >= deploy.time
    return (current.published or 0) > deploy.time and _is_new(context, key, current, deploy)


def _is_new(context: Context, key: Key, built: Record, deploy: Deploy) -> bool:
    """Whether a build has an explicit fingerprint that neither we nor the follower knew before."""
    fingerprint = built.terms.fingerprint
    if fingerprint is None or built.terms.is_derived:
        return False
    spellings = context.followers.lineage.spellings_if_new(key, fingerprint)
    return bool(spellings) and set(spellings).isdisjoint(deploy.fingerprints)


def _require_possible(key: Key, deploy: Deploy, may_publish: bool) -> None:
    lost = f"the deploy of {key.name!r} was lost in a full stop of the daemon"
    if not may_publish:
        raise AccessDeniedError(f"{lost}, and only its owner can publish it again")
    if deploy.writable:
        raise InvalidRequestError(f"{lost}; call share() again")


def _terms(context: Context, request: Incoming, key: Key, deploy: Deploy, replaces: int) -> Terms:
    begin = commands.Begin(
        key.name,
        metadata=deploy.metadata,
        strategy=deploy.strategy,
        if_version=replaces,
        idle_ttl=deploy.idle_ttl,
        evictable=deploy.evictable,
        readers="everyone" if deploy.readers == access.EVERYONE else deploy.readers,
        owner=key.owner,
        fingerprint=deploy.fingerprint,
        is_derived=deploy.is_derived,
        keep=deploy.keep or 0,
    )
    terms = request.terms(begin, context.default_strategy)
    return changed(terms, stamps=_FIRST_TIME.pack(deploy.time))


def awaits_followers(context: Context, key: Key) -> bool:
    """Whether a follower may be just about to bring this name's deploy back to a new daemon."""
    store = context.store
    return (
        time.monotonic() < context.started + _FOLLOWERS_RETURN
        and key not in store.current
        and lives_mark(key) in store.numbers
        and not context.followers.lineage.ended_at(key)
    )


def note_end(context: Context, key: Key) -> None:
    """A name was deleted or evicted, or has expired. No follower may bring it back.

    Its followers are told. A mark is for any that cannot be: a forked one, or one that has not come
    back since a crash. If there may be such, the data folder gets the mark too, since the runtime
    folder may be lost.
    """
    store = context.store
    now = time.monotonic()
    context.followers.lineage.note_end(key, now)
    if lives_mark(key) in store.numbers:
        context.raise_number(lives_mark(key), store.numbers.last(lives_mark(key)) + 1)
        if context.has_predecessor or any(each.record.key == key for each in store.named(key.name)):
            with contextlib.suppress(OSError, ShmTensorError):  # it may have no usable data folder
                context.journal.shelf.require_open()
                context.journal.shelf.note_numbers()
    for peer, report in context.followers.reports(key):
        context.router.tell(peer, Event("deleted", report.follower, now))
    draft = store.builders.get(key)
    if draft and draft.record.terms.origin == "deployed" and draft.record.terms.stamps:
        store.release(draft.record.creator, draft.record.id, now)
