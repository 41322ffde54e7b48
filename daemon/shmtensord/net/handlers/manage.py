"""Looking at entries, deleting them, and stopping the daemon."""

import fnmatch
import heapq
import re
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from shmtensor._wire import codec, commands
from shmtensor._wire.replies import Description, Listing, Reply, Totals
from shmtensor.errors import AccessDeniedError, NotFoundError, VersionConflictError
from shmtensord.net.context import Context
from shmtensord.net.handlers.containers import describe
from shmtensord.net.handlers.read import find
from shmtensord.net.request import Incoming, InSteps, NotYet, Steps
from shmtensord.state import access, reports
from shmtensord.state.model import Version
from shmtensord.state.store import Store

_LISTED_AT_ONCE = 100
_ESCAPED = re.compile(r"\[([*?[])]")  # as `glob.escape` writes a character that would be special


def info(context: Context, request: Incoming, command: commands.Info) -> Description:
    version = find(context, request, command)
    record = version.record
    access.require_reader(request.peer, record, to_see=True)
    if record.id == command.after:
        still = f"{command.name!r} is still at version {record.number}"
        raise NotYet(request.key(command), NotFoundError(still))
    entry = describe(context, version)
    return Description(entry, record.id, record.published, time.monotonic())


def list_entries(context: Context, request: Incoming, command: commands.ListEntries) -> Listing:
    store, pattern = context.store, command.pattern
    if pattern and not set(_ESCAPED.sub("", pattern)) & set("*?["):
        named = store.named(_ESCAPED.sub(r"\1", pattern))
        versions = [each for each in named if command.all or each.state == "current"]
    else:
        versions = [*(store.versions if command.all else store.current).values()]
    raise InSteps(_listing(context, request, command, versions))


def _as_of_now(
    store: Store, versions: list[Version], were_current: set[Version], *, with_others: bool
) -> Iterator[Version]:
    """Since the listing began, a version may have been replaced or freed."""
    for version in versions:
        record = version.record
        if version in were_current and record.key and (now := store.current.get(record.key)):
            yield now
        if with_others and version.state != "current" and store.versions.get(record.id) is version:
            yield version


def _listing(
    context: Context, request: Incoming, command: commands.ListEntries, versions: list[Version]
) -> Steps:
    """A long listing shows each entry as it is when its turn comes, and not all at one moment."""
    store, matches = context.store, re.compile(fnmatch.translate(command.pattern)).match
    runs, were_current = [], {each for each in versions if each.state == "current"}
    for start in range(0, len(versions), _LISTED_AT_ONCE):
        if start:
            yield 0
        run, turn = [], versions[start : start + _LISTED_AT_ONCE]
        for version in _as_of_now(store, turn, were_current, with_others=bool(command.all)):
            record = version.record
            if (
                record.terms.part_of not in store.versions  # it counts in its queue's size
                and matches(name := record.terms.name or "")
                and access.may_see(request.peer, record)
            ):
                # By name, with the unnamed last. Then by version, with the pending ones last.
                order = (not name, name, not record.number, record.number)
                run.append((order, codec.encode(describe(context, version))))
        runs.append(sorted(run))
    entries: list[Any] = []
    for _, packed in heapq.merge(*runs):
        entries.append(Raw(packed))
        if len(entries) % (16 * _LISTED_AT_ONCE) == 0:
            yield 0
    return Listing(entries)


def stats(context: Context, request: Incoming, command: commands.GetStats) -> Totals:
    return Totals(context.stats())


def delete(context: Context, request: Incoming, command: commands.Delete) -> Description:
    key, idle = request.key(command), command.if_idle
    access.require_owner(request.peer, key.owner, "delete")
    version = context.store.find(key)
    if idle is not None and (version.leases or time.monotonic() - version.last_used < idle):
        raise VersionConflictError(f"{key.name!r} has been in use in the last {idle:g} s")
    return Description(reports.entry(context.store, context.store.delete(key)), version.record.id)


def shutdown(context: Context, request: Incoming, command: commands.Shutdown) -> Reply:
    if not request.peer.admin:
        raise AccessDeniedError("only an admin may stop the daemon")
    (context.restart if command.restart else context.stop)()
    return Reply()
