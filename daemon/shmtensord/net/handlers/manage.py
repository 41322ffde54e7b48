"""Looking at entries, deleting them, and stopping the daemon."""

import dataclasses
import fnmatch
import heapq
import re
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from shmtensor._tree.devices import HOST
from shmtensor._wire import codec, commands
from shmtensor._wire.replies import Description, EntryCount, Listing, PackedEntry, Reply, Totals
from shmtensor.errors import AccessDeniedError, NotFoundError, VersionConflictError
from shmtensord.backends.base import Lifetime
from shmtensord.net.context import Context
from shmtensord.net.handlers import caches, queues, republish, streams
from shmtensord.net.handlers.read import find
from shmtensord.net.request import Incoming
from shmtensord.net.waits import NEXT_TURN, Change, Steps
from shmtensord.state import access, reports
from shmtensord.state.model import Peer, Version
from shmtensord.state.store import Store

_LISTED_AT_ONCE = 100
_ESCAPED = re.compile(r"\[([*?[])]")  # as `glob.escape` writes a character that would be special


def info(context: Context, request: Incoming, command: commands.Info) -> Steps[Description]:
    key = request.key(command)
    republish.require_epoch(context, command.epoch)
    while True:
        try:
            version = find(context, request, key, command)
        except NotFoundError as missing:
            yield Change(key, missing)
            continue
        record = version.record
        access.require_reader(request.peer, record, to_see=True)
        if record.id != command.after:
            context.permits.look(version)
            entry = _describe(context, version, request.peer)
            return Description(entry, record.id, record.published, time.monotonic())
        yield Change(key, NotFoundError(f"{key.name!r} is still at version {record.number}"))


def _describe(context: Context, version: Version, viewer: Peer) -> PackedEntry:
    """As `reports.entry`, with the figures that only a container's own memory holds."""
    entry = reports.entry(context.store, version, viewer)
    if entry.kind == "tree" or entry.state == "pending":
        return entry
    if entry.kind == "queue":
        return queues.with_depth(context, version, entry)
    if entry.kind == "stream":
        return streams.with_lags(context, version, entry)
    return caches.with_counts(context, version, entry)


def _with_other_caches(
    store: Store, version: Version, entry: PackedEntry, viewer: Peer
) -> PackedEntry:
    """In a listing with one row for each name, a cache's row stands for all under its name."""
    key = version.record.key
    for cache in store.caches(key)[1:] if key else ():
        other = reports.entry(store, cache, viewer)
        entry = dataclasses.replace(
            entry,
            nbytes=entry.nbytes + other.nbytes,
            bytes_by_device={HOST: entry.nbytes + other.nbytes},
            segments=entry.segments + other.segments,
            holders=entry.holders + other.holders,
            num_leases=entry.num_leases + other.num_leases,
            last_used=max(entry.last_used, other.last_used),
        )
    return entry


def _candidates(store: Store, command: commands.ListEntries) -> list[Version]:
    """The versions that may match. A pattern that is a plain name costs no walk over them all."""
    pattern = command.pattern
    if pattern and not set(_ESCAPED.sub("", pattern)) & set("*?["):
        named = store.named(_ESCAPED.sub(r"\1", pattern))
        return [each for each in named if command.all or each.state == "current"]
    return list((store.versions if command.all else store.current).values())


def _as_of_now(
    store: Store, versions: list[Version], were_current: set[Version], *, with_others: bool
) -> Iterator[Version]:
    """Since the listing began, a version may have been replaced or freed."""
    for version in versions:
        record = version.record
        if version in were_current and record.key and record.key in store.current:
            yield store.current[record.key]
        if with_others and version.state != "current" and store.versions.get(record.id) is version:
            yield version


def list_entries(
    context: Context, request: Incoming, command: commands.ListEntries
) -> Steps[Listing]:
    """A long listing shows each entry as it is when its turn comes, and not all at one moment."""
    store = context.store
    matches = re.compile(fnmatch.translate(command.pattern)).match
    context.permits.look()
    versions = _candidates(store, command)
    were_current = {each for each in versions if each.state == "current"}
    runs = []  # each step encodes and sorts its own entries, so that the last only has to merge
    for start in range(0, len(versions), _LISTED_AT_ONCE):
        if start:
            yield NEXT_TURN
        run = []
        turn = versions[start : start + _LISTED_AT_ONCE]
        for version in _as_of_now(store, turn, were_current, with_others=command.all):
            record = version.record
            name = record.terms.name or ""
            if (
                record.terms.part_of not in store.versions  # it counts in its queue's size
                and matches(name)
                and access.may_see(request.peer, record)
            ):
                # By name, with the unnamed last. Then by version, with the pending ones last.
                order = (not name, name, not record.number, record.number)
                entry = _describe(context, version, request.peer)
                if entry.kind == "cache" and not command.all:
                    entry = _with_other_caches(store, version, entry, request.peer)
                run.append((order, codec.encode(entry)))
        runs.append(sorted(run))
    entries: list[Any] = []
    for _, packed in heapq.merge(*runs):
        entries.append(Raw(packed))
        if len(entries) % (16 * _LISTED_AT_ONCE) == 0:
            yield NEXT_TURN
    return Listing(entries)


def stats(context: Context, request: Incoming, command: commands.GetStats) -> Totals:
    return Totals(context.stats())


def delete(context: Context, request: Incoming, command: commands.Delete) -> Description:
    key = request.key(command)
    idle = command.if_idle
    access.require_owner(request.peer, key.owner, "delete")
    version = context.store.newest(key)
    context.permits.look(version)
    for each in context.store.caches(key) or [version]:
        if idle is not None and (each.leases or time.monotonic() - each.last_used < idle):
            raise VersionConflictError(f"{key.name!r} has been in use in the last {idle:g} s")
    context.store.delete(key)
    queues.on_deleted(context, key)
    return Description(reports.entry(context.store, version, request.peer), version.record.id)


def count_entries(
    context: Context, request: Incoming, command: commands.CountEntries
) -> EntryCount:
    _require_admin(request)
    entries = context.store.current.values()
    lasting = sum(context.backends.lifetime(each.record) >= Lifetime.FILE for each in entries)
    return EntryCount(len(entries) - lasting, lasting)


def _require_admin(request: Incoming) -> None:
    if not request.peer.admin:
        raise AccessDeniedError("only an admin may stop the daemon")


def shutdown(context: Context, request: Incoming, command: commands.Shutdown) -> Reply:
    _require_admin(request)
    if command.restart:
        context.restart()
    else:
        context.stop()
    return Reply()
