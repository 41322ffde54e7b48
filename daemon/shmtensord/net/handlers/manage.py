"""Looking at entries, deleting them, and stopping the daemon."""

import fnmatch
import re
import time

from shmtensor._wire import commands
from shmtensor._wire.replies import Description, Listing, Reply, Totals
from shmtensor.errors import AccessDeniedError, NotFoundError, VersionConflictError
from shmtensord.net.context import Context
from shmtensord.net.handlers.containers import describe
from shmtensord.net.handlers.read import find
from shmtensord.net.request import Incoming, NotYet
from shmtensord.state import access, reports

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
    is_one_name = pattern and not set(_ESCAPED.sub("", pattern)) & set("*?[")
    versions = store.named(_ESCAPED.sub(r"\1", pattern)) if is_one_name else store.versions.values()
    entries = [
        describe(context, version)
        for version in versions
        if (command.all or version.state == "current")
        and version.record.terms.part_of not in store.versions  # it counts in its queue's size
        and (is_one_name or fnmatch.fnmatchcase(version.record.terms.name or "", pattern))
        and access.may_see(request.peer, version.record)
    ]
    # By name, with the unnamed last. Then by version, with the pending ones (number 0) last.
    entries.sort(key=lambda e: (e.name is None, e.name or "", not e.version, e.version))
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
