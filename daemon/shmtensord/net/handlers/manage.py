"""Looking at entries, deleting them, and stopping the daemon."""

import fnmatch
import os
import sys
import time

from shmtensor._wire.protocol import Message
from shmtensor.errors import AccessDeniedError, NotFoundError, VersionConflictError
from shmtensord.net.context import Host, NotYet
from shmtensord.net.handlers.read import find
from shmtensord.net.request import Request
from shmtensord.service import config
from shmtensord.service.manager import EXIT_RESTART
from shmtensord.state import access, reports


def info(host: Host, request: Request) -> Message:
    version = find(host, request)
    record = version.record
    access.require_reader(request.peer, record, to_see=True)
    if record.id == request.optional("after", str):
        still = f"{record.terms.name!r} is still at version {record.number}"
        raise NotYet(request.key, NotFoundError(still))
    return {"entry": reports.entry(version), "version_id": record.id}


def list_entries(host: Host, request: Request) -> Message:
    pattern, store = request.need("pattern", str), host.store
    versions = store.versions.values() if request.optional("all", bool) else store.current.values()
    entries = [
        reports.entry(version)
        for version in versions
        if access.may_see(request.peer, version.record)
        and fnmatch.fnmatchcase(version.record.terms.name or "", pattern)
    ]
    entries.sort(key=lambda e: (e["name"] is None, e["name"] or "", not e["version"], e["version"]))
    return {"entries": entries}


def stats(host: Host, request: Request) -> Message:
    own = {
        "pid": os.getpid(),
        "num_connections": len(host.connections.by_peer),
        "ready": host.ready,
    }
    return {"stats": reports.stats(host.store) | own}


def delete(host: Host, request: Request) -> Message:
    key, idle = request.key, request.optional("if_idle", float)
    access.require_owner(request.peer, key.owner, "delete")
    version = host.store.find(key)
    if idle is not None and (version.leases or time.time() - version.last_used < idle):
        raise VersionConflictError(f"{key.name!r} has been in use in the last {idle:g} s")
    return {"entry": reports.entry(host.store.delete(key))}


def shutdown(host: Host, request: Request) -> Message:
    if not request.peer.admin:
        raise AccessDeniedError("only an admin may stop the daemon")
    if restart := request.optional("restart", bool):
        config.load(sys.argv[1:])  # or a fault in it would leave no one serving
    host.stop(EXIT_RESTART if restart else 0)
    return {}
